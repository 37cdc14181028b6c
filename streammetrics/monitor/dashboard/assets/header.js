// The bar at the top: the model, the slice, the range, and whether the page is live.

import { get, lastLink, link } from "./address.js";
import { byId, fill, h, menu } from "./dom.js";
import { isPaused } from "./polling.js";

export function showHeader(view, isLost) {
  const names = view.models.map(({ name, firing }) => [name, firing ? `${name} (${firing} firing)` : name]);
  fill(
    byId("subject"),
    names.length > 1 ? menu("model", "Model", names, view.model) : h("h1", {}, view.model),
    view.slice !== null &&
      h("a.chip", { href: link({ slice: null }), title: "Show all events" }, h("span", {}, `${view.by}: ${view.slice}`), "✕"),
    view.description && h("span.description", {}, view.description),
  );
  const ranges = [...view.ranges, "all"];
  const item = (last, title) => h("a", { href: lastLink(last), "aria-current": last === view.last && "true" }, title);
  const state = isLost ? "Offline" : isPaused() ? "Paused" : "Live";
  fill(
    byId("controls"),
    (get("start") !== null || get("end") !== null || !ranges.includes(view.last)) &&
      h("a.chip", { href: lastLink(null), title: "Back to the newest events" }, h("span", {}, stretch(view)), "✕"),
    h("nav.ranges", { "aria-label": "Time range" }, ranges.map((last) => item(last, last === "all" ? "All" : last))),
    h(`a.pulse.${state.toLowerCase()}`, { href: link({ paused: isPaused() ? null : 1 }), title: isPaused() ? "Resume" : "Pause" }, state),
  );
  const mark = view.verdict.level === "bad" ? "⚠ " : "";
  document.title = `${mark}${[view.model, view.slice, "streammetrics"].filter(Boolean).join(" · ")}`;
}

function stretch({ last }) {
  const [start, end] = ["start", "end"].map((key) => get(key)?.replace("T", " ").replace(/Z$/, ""));
  if (!start) return end ? `${last} to ${end}` : `Last ${last}`;
  return end ? `${start} to ${end.replace(`${start.split(" ")[0]} `, "")}` : `From ${start}`;
}
