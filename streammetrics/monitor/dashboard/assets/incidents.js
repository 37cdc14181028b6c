// The verdict with the incidents that are firing, the one that is open, and those that have ended.

import { api, get, link, liveLink, rangeLink } from "./address.js";
import { byId, caption, fill, h } from "./dom.js";
import { refresh } from "./polling.js";

const MARKS = { good: "✓", warning: "!", bad: "!", idle: "…" };
const MAX_LISTED = 3; // more than this would push the charts off the screen

export function showIncidents({ verdict, firing, resolved, incident }) {
  const others = firing.filter(({ id }) => id !== incident?.id);
  const isWhole = get("alerts") === "all";
  const limit = incident ? 0 : MAX_LISTED;
  const shown = isWhole ? others : others.slice(0, limit);
  const more = isWhole ? "Show fewer" : `Show ${others.length - limit} more`;
  fill(
    byId("verdict"),
    h(
      `section.verdict.${verdict.level}`,
      {},
      h("span.mark", { "aria-hidden": "true" }, MARKS[verdict.level]),
      h("p.headline", {}, h("strong", { role: "status" }, verdict.title), h("span", {}, verdict.detail)),
      verdict.warnings.map((warning) => h("p.warning", {}, warning)),
      shown.length > 0 && h("ul.incidents", {}, shown.map(row)),
      others.length > limit && h("a", { href: link({ alerts: isWhole ? null : "all" }), "data-key": "more" }, more),
    ),
  );
  fill(byId("incident"), incident && opened(incident));
  fill(
    byId("resolved"),
    resolved.length > 0 && [h("h2", {}, "Resolved incidents"), h("section.sm-card", {}, h("ul.incidents", {}, resolved.map(row)))],
  );
}

const badge = (status) => h(`span.badge.${status.toLowerCase()}`, {}, status);

const acceptButton = ({ id, status, message, is_of_feed: isOfFeed }) => {
  const effect = isOfFeed ? "Acknowledge this? It stays quiet until it has ended or grown." : "Take this as the new normal? Its alerts resolve, and their rules learn afresh.";
  const attributes = { type: "button", "data-accepts": id, "data-asks": `${message}\n\n${effect}`, "data-key": `accept ${id}` };
  return status === "Firing" && h("button", attributes, "Accept");
};

function row(incident) {
  const { id, status, time, message, resolution, href, action, is_of_feed: isOfFeed } = incident;
  return h(
    "li",
    {},
    h("span.when", {}, status === "Firing" ? badge(isOfFeed ? "Feed" : "Model") : badge(status), h("time", {}, time)),
    h("p", {}, h("a", { href, tabindex: -1 }, message), resolution && h("span.sm-quiet", {}, resolution)),
    h("span.actions", {}, h("a.button", { href, "data-key": `open ${id}` }, action), acceptButton(incident)),
  );
}

function opened(incident) {
  const { id, status, time, message, resolution, remark, alerts, count, chosen, throughout, href, action } = incident;
  const alert = (each) =>
    h(
      "li",
      { "aria-current": each.chosen && "true" },
      h("span.when", {}, badge(each.status), h("time", {}, each.time)),
      h("p", {}, h("a", { href: each.href, "data-key": `alert ${each.id}` }, each.message)),
    );
  const isListed = get("alerts") === "own";
  return h(
    "section.sm-card",
    {},
    h(
      "div.card-top",
      {},
      h("span.when", {}, h("h3", {}, `Incident ${id}`), badge(status), h("time", {}, time)),
      h("span.actions", {}, acceptButton(incident), h("a.button", { href: liveLink({ where: null, by: null, figure: null, alerts: null }) }, "Close")),
    ),
    h("p.message", {}, chosen ?? message),
    caption(remark),
    caption(resolution),
    h(
      "p.more",
      {},
      (chosen || !throughout) && h("a", { href }, chosen ? "Back to the incident" : action),
      alerts.length > 0 && h("a", { href: link({ alerts: isListed ? null : "own" }), "aria-expanded": String(isListed), "data-key": "alerts" }, count),
      throughout && h("a", { href: rangeLink(throughout.start, throughout.end) }, "All its events"),
    ),
    isListed && h("ul.incidents", {}, alerts.map(alert)),
  );
}

document.addEventListener("click", async ({ target }) => {
  const { accepts, asks } = target.dataset;
  if (!accepts || !confirm(asks)) return;
  const response = await fetch(api(`incidents/${accepts}/accept`), { method: "POST" }).catch(() => null);
  if (!response?.ok) {
    const answer = await response?.json().catch(() => null);
    alert(`It was not accepted. ${answer?.detail ?? "The monitor cannot be reached."}`);
  }
  refresh();
});
