// What the page says when it has nothing to show, or cannot reach the monitor.

import { lastLink, link } from "./address.js";
import { byId, fill, h } from "./dom.js";

export function showEmpty(view) {
  fill(byId("empty"), !view.count && h("section.sm-card.empty", {}, emptiness(view)));
}

function emptiness({ counted, received, slice, last, dead_letters: rejected, first_steps: steps }) {
  if (counted) {
    return [
      h("h2", {}, slice === null ? "No events in this range" : "No events for this slice in this range"),
      h(
        "p.choices",
        {},
        slice !== null && h("a", { href: link({ slice: null }) }, "Show all slices"),
        last !== "all" && h("a", { href: lastLink("all") }, "Show all time"),
      ),
    ];
  }
  if (received) {
    const why = rejected.rows[0]?.[1];
    return [
      h("h2", {}, "Events are arriving, but none is counted yet"),
      h("p", {}, why ? `The newest was rejected: ${why}` : "The tables under Feed show where they are."),
    ];
  }
  return [
    h("h2", {}, "No events yet"),
    h("p", {}, "Post some as JSON Lines or a JSON array, and this page will fill in by itself."),
    h("pre", {}, steps),
    h("p", {}, "To see it on generated data first, run ", h("code", {}, "streammetrics demo --live"), "."),
  ];
}

// `shownAt` is when the metrics on the page came, if there are any. No fault clears the notice.
export function showFault(fault, shownAt) {
  fill(byId("trouble"), fault && h("section.verdict.warning", {}, h("span.mark", {}, "!"), h("div", {}, words(fault, shownAt))));
}

function words({ status, detail }, shownAt) {
  const say = (title, ...rest) => h("p.headline", {}, h("strong", {}, title), h("span", {}, rest));
  const age = shownAt ? `The metrics below are from ${shownAt.toISOString().slice(11, 19)} UTC. ` : "";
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
