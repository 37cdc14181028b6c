// The view lives in the URL, so a link, a reload and the back button all keep it.

const FOR_PAGE = ["sort", "find", "alerts"]; // these need no answer from the server
const FOR_SERVER = ["model", "last", "start", "end", "paused", "slice", "where", "by", "incident", "alert", "provisional", "figure", "arrival", "threshold", "recall"];
const changes = new EventTarget();

export const get = (key) => new URLSearchParams(location.search).get(key);

// The address of this view with some parts changed. Null removes a part, and a list repeats it.
export function link(parts) {
  const query = new URLSearchParams(location.search);
  if ("where" in parts) query.delete("slice");
  for (const [key, value] of Object.entries(parts)) {
    query.delete(key);
    for (const each of [value ?? []].flat()) query.append(key, each);
  }
  query.sort();
  return `?${query}`;
}

// A new range closes the incident, whose own range it was. `last` stays, to go back to.
const LIVE = { start: null, end: null, paused: null, incident: null, alert: null };
export const liveLink = (parts) => link({ ...LIVE, ...parts });
export const lastLink = (last) => liveLink({ last, paused: get("paused") });
export const rangeLink = (start, end) => liveLink({ start, end });

export function go(address, { replace = false } = {}) {
  const isSame = address === link({});
  history[replace || isSame ? "replaceState" : "pushState"](null, "", address === "?" ? location.pathname : address);
  changes.dispatchEvent(new Event("change"));
}

export const onChange = (listener) => changes.addEventListener("change", listener);

// Built from the origin, since fetch refuses an address that was opened with a password in it.
export const api = (path) => new URL(`api/${path}`, location.origin + location.pathname);

export function request() {
  const [url, query] = [api("dashboard"), new URLSearchParams(location.search)];
  if (query.has("start")) query.delete("last");
  for (const key of FOR_SERVER) for (const value of query.getAll(key)) url.searchParams.append(key, value);
  return url;
}

addEventListener("popstate", () => changes.dispatchEvent(new Event("change")));

document.addEventListener("click", (event) => {
  const anchor = event.target.closest("a[href^='?']");
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (anchor.closest(".incidents")) scrollTo(0, 0);
  go(anchor.getAttribute("href"));
});

// Another model keeps only the range.
const ofOldModel = () => [...FOR_PAGE, ...FOR_SERVER].filter((key) => !["last", "start", "end"].includes(key));

document.addEventListener("change", ({ target }) => {
  const key = target.dataset.sets;
  if (!key) return;
  const cleared = key === "model" ? Object.fromEntries(ofOldModel().map((each) => [each, null])) : {};
  go(link({ ...cleared, [key]: target.value }));
});
