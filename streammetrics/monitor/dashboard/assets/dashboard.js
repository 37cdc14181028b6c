// Starts the page, and hands each answer of the server to the parts that show it.

import { link, onChange } from "./address.js";
import { byId, fill, h, tableCard } from "./dom.js";
import { showHeader } from "./header.js";
import { showIncidents } from "./incidents.js";
import { showPlots } from "./plots.js";
import { follow, poll } from "./polling.js";
import { showSlices } from "./slices.js";
import { showEmpty, showFault } from "./states.js";
import { showThreshold } from "./threshold.js";

let view, shownAt;
let isPressed = false; // nothing may move under a click or a drag

function show(fresh) {
  if (isPressed) return setTimeout(() => fresh === view && show(fresh), 100);
  setWaiting(false);
  byId("content").hidden = false;
  byId("content").classList.remove("stale");
  showFault(null);
  showHeader(view);
  showIncidents(view);
  showEmpty(view);
  showSlices(view);
  showThreshold(view);
  fill(byId("verdicts"), view.verdicts?.map((said) => h("p.sm-card", {}, said)));
  fill(byId("covers"), view.covers);
  fill(byId("tiles"), view.tiles?.map(tile));
  fill(byId("legend"), view.legend?.map((name) => h("span", {}, name)), view.is_dotted && h("span.dotted", {}, "Provisional"));
  fill(byId("labels"), view.labels && view.received > 0 && labels(view.labels));
  fill(byId("comparisons"), view.comparisons?.map((table) => tableCard(table)));
  fill(byId("notes"), view.notes?.map((note) => h("p.sm-note", {}, note)));
  fill(byId("confusions"), view.confusions && tableCard(view.confusions));
  const feeds = [...view.feeds, view.counted > 0 && view.fields].filter(Boolean);
  fill(byId("feed"), section("Feed", feeds.map((table) => tableCard(table))));
  const more = h("p.more", {}, h("a", { href: `api/dead-letters?model=${encodeURIComponent(view.model)}` }, "More, in full, as JSON"));
  fill(byId("rejected"), view.dead_letters.rows.length > 0 && tableCard(view.dead_letters, "letters", more));
  fill(byId("metrics"), view.count > 0 && section("All metrics", view.tables.map(metricCard)));
  showPlots(view);
}

const section = (title, cards) => [h("h2", {}, title), h("div.sm-grid", {}, cards)];
const metricCard = (table) => tableCard(table, table.headings.length > 4 ? "sm-wide" : "");

function tile({ title, readings, firing, alarm }) {
  const sides = readings.length > 1 ? ["Before", "After"] : [];
  const reading = ([value, detail], at) =>
    h("div", {}, sides[at] && h("small.sm-quiet", {}, sides[at]), h("strong", {}, value), h("small.sm-quiet", {}, detail));
  const parts = [h("span.sm-quiet", {}, title), h("div.readings", {}, readings.map(reading)), alarm && h("small.alarm", {}, alarm)];
  return h(firing ? "section.sm-card.firing" : "section.sm-card", {}, parts);
}

function labels({ words, provisional }) {
  const href = link({ provisional: provisional ? "false" : null });
  return [words, " ", h("a", { href }, provisional ? "Show only final metrics" : "Show provisional metrics too")];
}

const setWaiting = (isWaiting) => document.body.setAttribute("aria-busy", isWaiting);

function onView(fresh) {
  [view, shownAt] = [fresh, new Date()];
  show(fresh);
}

function onFault(fault) {
  setWaiting(false);
  byId("content").classList.add("stale");
  showFault(fault, shownAt);
  if (view) showHeader(view, true);
}

addEventListener("pointerdown", ({ button, target }) => (isPressed = button === 0 && !target.closest("select")), true);
for (const event of ["pointerup", "pointercancel", "blur"]) addEventListener(event, () => (isPressed = false));

onChange(() => {
  if (view) for (const part of [showSlices, showIncidents, showHeader]) part(view); // their links follow the address
  follow();
});
poll(onView, onFault, () => setWaiting(true));
