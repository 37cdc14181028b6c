// The verdict with the alerts that are firing, and the list of those that have resolved.

import { api, get, link } from "./address.js";
import { byId, caption, fill, h } from "./dom.js";
import { refresh } from "./polling.js";

const MARKS = { good: "✓", warning: "!", bad: "!", idle: "…" };
const MAX_OPEN = 4; // more than this would push the charts off the screen

export function showAlerts({ verdict, firing, resolved }) {
  const isOpen = get("alerts") === "all";
  const shown = isOpen ? firing : firing.slice(0, MAX_OPEN);
  const more = isOpen ? "Show fewer" : `Show ${firing.length - MAX_OPEN} more`;
  fill(
    byId("verdict"),
    h(
      `section.verdict.${verdict.level}`,
      {},
      h("span.mark", { "aria-hidden": "true" }, MARKS[verdict.level]),
      h(
        "div",
        {},
        h("p.headline", {}, h("strong", { role: "status" }, verdict.title), h("span", {}, verdict.detail)),
        verdict.warnings.map((warning) => h("p.warning", {}, warning)),
        shown.length > 0 && h("ul.alerts", {}, shown.map(row)),
        firing.length > MAX_OPEN && h("a", { href: link({ alerts: isOpen ? null : "all" }) }, more),
      ),
    ),
  );
  fill(
    byId("resolved"),
    resolved.length > 0 && [
      h("h2", {}, "Resolved alerts"),
      h("section.sm-card", {}, h("ul.alerts.sm-scroll", {}, resolved.map(row)), caption("Those of this range, newest first.")),
    ],
  );
}

function row({ id, slice, place, message, since, until }) {
  return h(
    "li",
    {},
    h("time", {}, until ? `${since} to ${until}` : since),
    h("a", { href: link({ slice }), title: `Show ${place}` }, message),
    !until && h("button", { type: "button", "data-accepts": id, title: "Take this as the new normal" }, "Accept"),
  );
}

document.addEventListener("click", async ({ target }) => {
  const id = target.dataset.accepts;
  const message = target.previousElementSibling?.textContent;
  if (!id || !confirm(`${message}\n\nTake this as the new normal? The alert resolves, and its rule learns afresh.`)) return;
  const response = await fetch(api(`alerts/${id}/accept`), { method: "POST" }).catch(() => null);
  if (!response?.ok) alert("The alert was not accepted. It may have resolved, or the monitor may be down.");
  refresh();
});
