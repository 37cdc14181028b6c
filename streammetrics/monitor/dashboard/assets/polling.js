// Asks for the view again and again, one request at a time, and says how that is going.

import { get, request } from "./address.js";

const EVERY_MS = 2000;
const PREPARING_MS = 500;
const PATIENCE_MS = 60_000;
const REST = 4; // times as long as an answer took, so that a heavy view cannot hog the monitor

let timer, pending, listeners, asked;

export function poll(onView, onFault, onWait) {
  listeners = { onView, onFault, onWait };
  document.addEventListener("visibilitychange", () => document.hidden || isPaused() || refresh());
  refresh();
}

export const isPaused = () => get("paused") !== null;

// Sorting and searching change the address but not the request, and so they change no number.
export function follow() {
  if (request().href === asked) return;
  listeners.onWait();
  refresh();
}

export async function refresh() {
  asked = request().href;
  clearTimeout(timer);
  pending?.abort();
  const own = (pending = new AbortController());
  const began = performance.now();
  const { view, fault } = await ask(AbortSignal.any([own.signal, AbortSignal.timeout(PATIENCE_MS)]));
  if (own.signal.aborted) return;
  // Asking again with no token would only bring the browser's prompt back every few seconds.
  if (fault?.status !== 401) {
    const rest = view ? REST * (performance.now() - began) : 0;
    const wait = fault?.status === 202 ? PREPARING_MS : Math.max(EVERY_MS, rest);
    timer = setTimeout(() => document.hidden || (view && isPaused()) || refresh(), wait);
  }
  if (view) listeners.onView(view);
  else listeners.onFault(fault);
}

async function ask(signal) {
  try {
    const response = await fetch(request(), { signal });
    if (response.status === 200) return { view: await response.json() };
    const { detail } = await response.json().catch(() => ({}));
    return { fault: { status: response.status, detail } };
  } catch {
    return { fault: { status: 0 } };
  }
}
