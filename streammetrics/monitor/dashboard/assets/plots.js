// Keeps a card for each chart that the server sends. charts.js draws in them.

import { go, link, request } from "./address.js";
import { byId, caption, fill, h, menu } from "./dom.js";

const cards = new Map(); // by place, since Plotly updates a chart much faster than it makes one

export function showPlots(view) {
  const timed = view.timeline ?? [];
  const wanted = new Map([
    ...timed.map((spec, at) => [`time-${at}`, spec]),
    ...(view.charts ?? []).map((spec) => [spec.key, spec]),
  ]);
  for (const [place, card] of cards) {
    if (wanted.has(place)) continue;
    Plotly.purge(card.chart);
    card.element.remove();
    cards.delete(place);
  }
  for (const [place, spec] of wanted) {
    if (!cards.has(place)) cards.set(place, newCard(place, spec, timed.includes(spec)));
  }
  // Only now is the layout settled, which Plotly measures.
  for (const [place, spec] of wanted) show(cards.get(place), spec);
}

function newCard(place, spec, isTimed) {
  const [top, bottom] = [h("div.card-top"), h("div")];
  const chart = h(`div.sm-chart.sm-${spec.size}`, { id: `chart-${place}`, role: "figure" });
  const element = h(spec.size === "tall" ? "section.sm-card.sm-wide" : "section.sm-card", {}, top, chart, bottom);
  if (isTimed) byId("timeline").append(element);
  else byId("threshold").before(element);
  new ResizeObserver(() => chart.data && chart.clientWidth && Plotly.Plots.resize(chart)).observe(chart);
  return { element, top, chart, bottom, isTimed };
}

function show(card, spec) {
  const title = spec.choices ? menu("figure", "Metric", Object.entries(spec.choices), spec.chosen) : h("h3", {}, spec.title);
  fill(card.top, title, h("div.legend", {}, spec.legend?.map((name) => h("span", { title: name }, name))));
  fill(card.bottom, caption(spec.caption));
  card.chart.setAttribute("aria-label", spec.title);
  // A reader's zoom lasts for as long as the key does.
  const query = request().searchParams;
  query.delete("threshold");
  const keyed = { ...spec, key: `${spec.key}?${query}` };
  const drawn = JSON.stringify(keyed);
  if (drawn === card.drawn) return;
  const isNew = !card.drawn;
  card.drawn = drawn;
  streammetrics.draw(card.chart, keyed);
  if (isNew && card.isTimed) card.chart.on("plotly_relayout", chooseRange);
}

// Plotly gives times as "2026-03-02 14:05:07.25", without the parts that are zero.
function chooseRange({ "xaxis.range[0]": from, "xaxis.range[1]": to }) {
  const iso = (time) => `${(time + "0000-01-01 00:00:00".slice(time.length)).slice(0, 19).replace(" ", "T")}Z`;
  if (from && to) go(link({ last: null, start: iso(from), end: iso(to) }));
}
