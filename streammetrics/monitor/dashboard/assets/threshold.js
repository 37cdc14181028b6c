// The threshold slider and its confusion matrix. It changes nothing in the monitor.

import { get, go, link } from "./address.js";
import { byId, caption, fill, h } from "./dom.js";

const SHADES = 5;
const input = byId("slider");
let slider;

input.addEventListener("input", showStop);
input.addEventListener("change", () => {
  const { threshold } = slider.stops[input.value];
  go(link({ threshold: threshold === slider.own ? null : threshold, recall: null }), { replace: true });
});
byId("typed").addEventListener("change", ({ target }) => {
  if (target.reportValidity()) go(link({ threshold: null, recall: null, [target.name]: target.value || null }));
});

export function showThreshold(view) {
  slider = view.slider;
  byId("threshold").hidden = !slider;
  if (!slider) return;
  input.max = slider.stops.length - 1;
  input.value = slider.stops.findIndex(({ threshold }) => threshold === slider.chosen);
  for (const box of byId("typed").querySelectorAll("input:not(:focus)")) box.value = get(box.name) ?? "";
  showStop();
}

function showStop() {
  const { stops, own, labels, figures: titles } = slider;
  const { threshold, used, cells, shares, figures } = stops[input.value];
  input.setAttribute("aria-valuetext", threshold);
  byId("typed").querySelector("input").placeholder = threshold;
  fill(
    byId("threshold-top"),
    h("h3", {}, "At threshold ", h("output", {}, String(threshold))),
    own !== null && threshold !== own && h("a", { href: link({ threshold: null, recall: null }) }, `Back to ${own}`),
  );
  const cell = (at) => h(`td.sm-shade-${Math.ceil(shares[at] * SHADES)}`, {}, cells[at]);
  const side = (tag, which, label) => h(tag, {}, h("span.sm-quiet", {}, which), " ", label);
  fill(
    byId("confusion"),
    h(
      "table.matrix",
      {},
      h("thead", {}, h("tr", {}, h("td"), labels.map((label) => side("th", "Predicted", label)))),
      h("tbody", {}, labels.map((label, row) => h("tr", {}, side("th", "Actual", label), cell(2 * row), cell(2 * row + 1)))),
    ),
    h("dl", {}, titles.map((title, at) => h("div", {}, h("dt.sm-quiet", {}, title), h("dd", {}, figures[at])))),
    caption(used ? `Scores here share a bin, so these are the counts at ${used}.` : slider.caption),
  );
}
