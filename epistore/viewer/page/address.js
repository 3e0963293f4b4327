// The address keeps the filter, the episode and the step, so a reload or a link comes back to them.

// Browsers refuse to change the address as often as scrubbing would.
const MILLISECONDS_BETWEEN_WRITES = 300;

const place = new URLSearchParams(location.hash.slice(1));
let isWriteDue = false;

/** @param {string} name */
export const remembered = (name) => place.get(name) ?? "";

/** @param {Record<string, string>} values An empty one is left out. */
export function remember(values) {
  for (const [name, value] of Object.entries(values)) {
    if (value) place.set(name, value);
    else place.delete(name);
  }
  if (isWriteDue || location.hash.slice(1) === String(place)) return;
  isWriteDue = true;
  setTimeout(() => {
    isWriteDue = false;
    history.replaceState(null, "", `#${place}`);
  }, MILLISECONDS_BETWEEN_WRITES);
}

addEventListener("hashchange", () => location.reload());
