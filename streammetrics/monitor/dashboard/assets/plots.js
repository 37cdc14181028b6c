// Keeps a card for each chart that the server sends. charts.js draws in them.

import { go, liveLink, rangeLink, request } from "./address.js";
import { byId, caption, fill, h, menu } from "./dom.js";

const SIZES = ["short", "usual", "large", "tall"];
const MENUS = { figure: "Metric", arrival: "On arrival" };
const cards = new Map(); // by place, since Plotly updates a chart much faster than it makes one

export function showPlots(view) {
  const timed = view.timeline ?? [];
  const wanted = new Map([
    ...timed.map((spec, at) => [`time-${at}`, spec]),
    ...(view.charts ?? []).map((spec) => [spec.key, spec]),
  ]);
  for (const [place, card] of cards) {
    if (wanted.has(place) && card.model === view.model) continue;
    Plotly.purge(card.chart);
    card.element.remove();
    cards.delete(place);
  }
  for (const [place, spec] of wanted) {
    if (!cards.has(place)) cards.set(place, { ...newCard(place, timed.includes(spec)), model: view.model });
    const { element, chart } = cards.get(place);
    element.classList.toggle("sm-wide", spec.size === "tall");
    for (const size of SIZES) chart.classList.toggle(`sm-${size}`, size === spec.size);
  }
  // Only now is the layout settled, which Plotly measures.
  for (const [place, spec] of wanted) show(cards.get(place), spec);
}

function newCard(place, isTimed) {
  const [top, bottom] = [h("div.card-top"), h("div")];
  const chart = h("div.sm-chart", { id: `chart-${place}`, role: "figure" });
  const element = h("section.sm-card", {}, top, chart, bottom);
  if (isTimed) byId("timeline").append(element);
  else byId("threshold").before(element);
  new ResizeObserver(() => chart.data && chart.clientWidth && Plotly.Plots.resize(chart)).observe(chart);
  return { element, top, chart, bottom, isTimed };
}

function show(card, spec) {
  const title = spec.menu ? menu(spec.menu.key, MENUS[spec.menu.key], spec.menu.options, spec.menu.chosen) : h("h3", {}, spec.title);
  fill(card.top, title);
  fill(card.bottom, caption(spec.caption));
  card.chart.setAttribute("aria-label", spec.title);
  // A reader's zoom lasts for as long as the key does.
  const query = request().searchParams;
  for (const key of ["threshold", "recall"]) query.delete(key);
  const keyed = { ...spec, key: `${spec.key}?${query}` };
  const drawn = JSON.stringify(keyed);
  if (drawn === card.drawn) return;
  const isNew = !card.drawn;
  card.drawn = drawn;
  streammetrics.draw(card.chart, keyed);
  if (!isNew || !card.isTimed) return;
  card.chart.on("plotly_relayout", chooseRange);
  card.chart.on("plotly_doubleclick", () => go(liveLink()));
}

// Plotly gives times as "2026-03-02 14:05:07.25", without the parts that are zero.
function chooseRange({ "xaxis.range[0]": from, "xaxis.range[1]": to }) {
  const iso = (time) => `${(time + "0000-01-01 00:00:00".slice(time.length)).slice(0, 19).replace(" ", "T")}Z`;
  if (from && to) go(rangeLink(iso(from), iso(to)));
}
