// Starts the page, and hands each answer of the server to the parts that show it.

import { onChange } from "./address.js";
import { showAlerts } from "./alerts.js";
import { byId, fill, h, tableCard } from "./dom.js";
import { showHeader } from "./header.js";
import { showPlots } from "./plots.js";
import { poll, refresh } from "./polling.js";
import { showSlices } from "./slices.js";
import { showEmpty, showFault } from "./states.js";
import { showThreshold } from "./threshold.js";

let view, shownAt;
let isPressed = false; // nothing may move under a click or a drag

function show(fresh) {
  if (isPressed) return setTimeout(() => fresh === view && show(fresh), 100);
  byId("loading").hidden = true;
  byId("content").hidden = false;
  byId("content").classList.remove("stale");
  showFault(null);
  showHeader(view, false);
  showAlerts(view);
  showEmpty(view);
  showSlices(view);
  showThreshold(view);
  fill(byId("comparisons"), view.comparisons?.map((said) => h("p.sm-card", {}, said)));
  fill(byId("tiles"), view.tiles?.map(tile));
  fill(byId("notes"), view.notes?.map((note) => h("p.sm-note", {}, note)));
  const letters = view.dead_letters.rows.length > 0 && tableCard(view.dead_letters, "letters");
  fill(byId("feed"), section("Feed", view.feeds.map((table) => tableCard(table))), letters);
  fill(byId("metrics"), view.tables && section("All metrics", view.tables.map(metricCard)));
  showPlots(view);
}

const section = (title, cards) => [h("h2", {}, title), h("div.sm-grid", {}, cards)];
const metricCard = (table) => tableCard(table, table.headings.length > 4 ? "sm-wide" : "");

function tile({ title, value, detail, firing }) {
  const parts = [h("span.sm-quiet", {}, title), h("strong", {}, value), h("small.sm-quiet", {}, detail)];
  return h(firing ? "section.sm-card.firing" : "section.sm-card", {}, parts);
}

function onView(fresh) {
  [view, shownAt] = [fresh, new Date()];
  show(fresh);
}

function onFault(fault) {
  byId("loading").hidden = true;
  byId("content").classList.add("stale");
  showFault(fault, shownAt);
  if (view) showHeader(view, true);
}

addEventListener("pointerdown", ({ button, target }) => (isPressed = button === 0 && !target.closest("select")), true);
for (const event of ["pointerup", "pointercancel", "blur"]) addEventListener(event, () => (isPressed = false));

onChange(() => {
  if (view) showSlices(view); // sorting and searching need no answer
  refresh();
});
poll(onView, onFault);
