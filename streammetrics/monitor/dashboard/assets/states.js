// What the page says when it has nothing to show, or cannot reach the monitor.

import { lastLink, link } from "./address.js";
import { byId, fill, h, tableCard } from "./dom.js";

export function showEmpty(view) {
  const fields = !view.counted && tableCard(view.fields, "fields");
  fill(byId("empty"), !view.tiles && h("section.sm-card.empty", {}, emptiness(view), fields));
}

function emptiness({ counted, received, filters, last, history, dead_letters: rejected, first_steps: steps }) {
  if (counted) {
    return [
      h("h2", {}, filters.length ? "No events for this slice in this range" : "No events in this range"),
      history && h("p", {}, `The history that is kept runs from ${history}.`),
      h(
        "p.choices",
        {},
        filters.length > 0 && h("a", { href: link({ where: null }) }, "Show all slices"),
        last !== "all" && h("a", { href: lastLink("all") }, "Show all time"),
      ),
    ];
  }
  if (received) {
    const why = rejected.rows[0]?.[1];
    return [
      h("h2", {}, "Events are arriving, but none is counted yet"),
      h("p", {}, why ? `The newest was rejected: ${why}` : "They may be waiting for their labels, or lack a value."),
      h("p", {}, h("a", { href: why ? "#rejected" : "#feed" }, "See where they are")),
    ];
  }
  return [
    h("h2", {}, "No events yet"),
    h("p", {}, "This checks an event, and keeps nothing:"),
    h("pre", {}, steps),
    h("p", {}, "Post your own without ", h("code", {}, "dry_run"), ", as JSON Lines or a JSON array, and this page will fill in."),
    h("p", {}, "To see it on generated data first, run ", h("code", {}, "streammetrics demo --live"), "."),
  ];
}

// `shownAt` is when the metrics on the page came, if there are any. No fault clears the notice.
export function showFault(fault, shownAt) {
  const [level, mark] = fault?.status === 202 ? ["idle", "…"] : ["warning", "!"];
  fill(byId("trouble"), fault && h(`section.verdict.${level}`, {}, h("span.mark", {}, mark), words(fault, shownAt)));
}

function words({ status, detail }, shownAt) {
  const say = (title, ...rest) => h("p.headline", {}, h("strong", {}, title), h("span", {}, rest));
  const age = shownAt ? `The metrics below are from ${shownAt.toISOString().slice(11, 19)} UTC. ` : "";
  if (status === 202) return say("Getting ready", detail);
  if (status === 401) {
    const again = h("a", { href: location.pathname + location.search }, "Sign in");
    return say("The monitor needs its token", again, " with any name, and the token as the password.");
  }
  if (status >= 400 && status < 500) {
    return say("This view cannot be shown", `${detail ?? `The answer was ${status}.`} `, h("a", { href: "?" }, "Start again"));
  }
  if (status === 503 && detail) return say("The monitor is not counting", detail);
  if (status === 500) return say("The monitor failed to answer", `Its log has the cause. ${age}Trying again…`);
  return say("The monitor cannot be reached", `${age}Trying again…`);
}
