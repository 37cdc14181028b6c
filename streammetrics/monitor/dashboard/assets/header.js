// The bar at the top: the model, the filters, the range, and whether the page is live.

import { get, go, lastLink, link, liveLink, rangeLink } from "./address.js";
import { byId, fill, h, menu } from "./dom.js";
import { isPaused } from "./polling.js";

const [custom, form] = [byId("custom"), byId("custom").querySelector("form")];
let range;

export function showHeader(view, isLost = false) {
  range = view.range;
  fill(
    byId("subject"),
    view.models.length > 1 ? menu("model", "Model", view.models, view.model) : h("h1", {}, view.model),
    view.filters.map(({ title, where }) => chip(link({ where, by: null }), title, "Remove this filter")),
    view.description && h("span.description", {}, view.description),
  );
  const ranges = [...view.ranges, "all"];
  const isChosen = ["start", "end", "incident"].some((key) => get(key) !== null);
  const item = (last) => h("a", { href: lastLink(last), "aria-current": !isChosen && last === view.last && "true" }, last === "all" ? "All" : last);
  fill(byId("chosen"), (isChosen || !ranges.includes(view.last)) && chip(liveLink(isChosen ? {} : { last: null }), view.stretch, "Back to the newest events"));
  fill(byId("ranges"), ranges.map(item));
  fill(byId("pulse"), pulse(view, isLost));
  const mark = view.verdict.level === "bad" ? "⚠ " : "";
  document.title = mark + [view.model, ...view.filters.map(({ title }) => title), "streammetrics"].join(" · ");
}

const chip = (href, words, title) => h("a.chip", { href, title }, h("span", {}, words), "✕");

function pulse(view, isLost) {
  const [state, href, title] = isPaused()
    ? ["Paused", link({ paused: null }), "Resume"]
    : get("end") !== null || view.incident?.throughout?.end
      ? ["Past", liveLink(), "Back to the newest events"]
      : ["Live", link({ paused: view.pause ?? 1 }), "Pause"];
  const shown = isLost ? "Offline" : state;
  return h(`a.pulse.${shown.toLowerCase()}`, { href, title }, shown);
}

// The boxes know no time zone, and the page's times are UTC.
custom.querySelector("summary").addEventListener("click", () => {
  for (const edge of ["start", "end"]) form.elements[edge].value = range?.[edge]?.slice(0, 16) ?? "";
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  close();
  go(rangeLink(...["start", "end"].map((edge) => `${form.elements[edge].value}Z`)));
});
custom.addEventListener("keydown", ({ key }) => key === "Escape" && close());

function close() {
  custom.open = false;
  custom.querySelector("summary").focus();
}
