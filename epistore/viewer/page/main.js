// Joins the parts of the page, and keeps them up to date with the store.

import { remembered } from "./address.js";
import * as api from "./api.js";
import { byId } from "./dom.js";
import { EpisodeView } from "./episode.js";
import { FilterForm } from "./filter.js";
import { showOverview } from "./heading.js";
import { Judging } from "./judging.js";
import { bindKeys } from "./keys.js";
import { List } from "./list.js";
import { Saves } from "./saves.js";
import { counted, errorText } from "./wording.js";

const POLL_MILLISECONDS = 1000;
const LARGE_MOVE_STEPS = 10;

let overview = await api.overview();
const saves = new Saves(overview.path);
const filter = new FilterForm(() => search());
const list = new List(saves, open);
const view = new EpisodeView(saves, (name, value) => filter.add(name, value));
const judging = new Judging(view, saves, overview.readOnly !== null);

let current = remembered("episode");
/** Until the person chooses an episode, the list may be sorted again as findings come in. */
let hasChosen = Boolean(current);
let searches = 0;

/** @param {string} id */
function open(id) {
  current = id;
  hasChosen = true;
  list.reveal(id);
  view.show(id);
}

/** @param {number} by */
function goOn(by) {
  // The episode that opened by itself may have been sorted down since, past some not yet seen.
  const at = hasChosen || list.ids[0] === current ? list.ids.indexOf(current) : -1;
  const id = list.ids[at < 0 ? 0 : at + by];
  if (id) open(id);
}

/** Asks for the list, and opens its first episode if the open one is not in it. */
async function search(keepsEpisode = false) {
  const number = ++searches;
  byId("sort-again").hidden = true;
  const listing = await api.listing(filter.value).catch(errorText);
  if (number !== searches) return;
  const ids = typeof listing === "string" ? [] : listing.ids;
  byId("search-error").textContent = typeof listing === "string" ? listing : "";
  byId("shown").textContent = counted(ids.length, "episode");
  list.show(ids);
  if (!current || !(keepsEpisode || ids.includes(current))) {
    current = ids[0] ?? "";
    if (current) view.show(current);
    else view.showNone(overview.episodes ? "No episode fits the filter." : "The store is empty.");
  }
  list.mark(current);
}

/** Takes in what was saved here or elsewhere, and new findings. */
async function refresh() {
  const wasGone = !byId("offline").hidden;
  const now = await api.overview().catch(errorText);
  Object.assign(byId("offline"), { hidden: typeof now !== "string", textContent: now });
  if (typeof now === "string") return;
  const before = overview;
  overview = now;
  showOverview(now);
  const hasNewFindings = now.checks.version !== before.checks.version;
  if (now.version === before.version && !hasNewFindings && !wasGone) return;
  filter.offerChoices(now);
  list.refresh();
  view.refresh();
  if (!hasNewFindings && now.episodes === before.episodes) return;
  if (hasChosen) byId("sort-again").hidden = false;
  else search(true);
}

async function rejectAll() {
  await saves.settled();
  const listing = await api.listing(filter.value).catch(() => null);
  if (!listing) return;
  list.show(listing.ids);
  byId("shown").textContent = counted(listing.ids.length, "episode");
  judging.rejectAll(listing);
}

function undo() {
  const { attrs = [], labels = [] } = saves.undo() ?? {};
  const [part, ...others] = [...attrs, ...labels];
  if (part && !others.length && part.id !== current) open(part.id);
}

/** @param {boolean} isStart Moves one end of the selection to the step shown. */
function selectTo(isStart) {
  if (!view.open) return;
  const { episode, player, timeline } = view.open;
  const [start, stop] = timeline.selection ?? [0, episode.length];
  const { step } = player;
  if (isStart) timeline.select([step, stop > step ? stop : episode.length]);
  else timeline.select([start <= step ? start : 0, step + 1]);
}

/** @type {(direction: number) => (isLarge: boolean) => void} */
const move = (direction) => (isLarge) =>
  view.open?.player.move(direction * (isLarge ? LARGE_MOVE_STEPS : 1));

bindKeys({
  next: { key: "arrowdown", act: () => goOn(1), repeats: true },
  previous: { key: "arrowup", act: () => goOn(-1), repeats: true },
  keep: { key: "k", act: () => judging.judge("keep") && goOn(1) },
  reject: { key: "r", act: () => judging.judge("reject") && goOn(1) },
  success: { key: "s", act: () => judging.judge("success") },
  failure: { key: "f", act: () => judging.judge("failure") },
  task: { key: "t", act: () => byId("task", HTMLInputElement).select() },
  undo: { key: "u", act: undo },
  play: { key: " ", act: () => view.togglePlaying() },
  back: { key: "arrowleft", act: move(-1), repeats: true },
  forward: { key: "arrowright", act: move(1), repeats: true },
  "first-step": { key: "home", act: () => view.open?.player.seek(0) },
  "last-step": { key: "end", act: () => view.open?.player.seek(Infinity) },
  faster: { key: "+", act: () => view.changeSpeed(1) },
  slower: { key: "-", act: () => view.changeSpeed(-1) },
  "next-finding": { key: "n", act: () => view.open?.timeline.nextFinding() },
  "range-start": { key: "i", act: () => selectTo(true) },
  "range-end": { key: "o", act: () => selectTo(false) },
  deselect: { key: "escape", act: () => view.open?.timeline.select(null) },
  zoom: { key: "z", act: () => view.open?.timeline.toggleZoom() },
  mask: { key: "m", act: () => judging.toggleMask() },
  subtask: { key: "l", act: () => byId("subtask").focus() },
  search: { key: "/", act: () => byId("search", HTMLInputElement).select() },
});
byId("reject-all").onclick = rejectAll;
byId("sort-again").onclick = () => search(true);
saves.addEventListener("saved", refresh);

showOverview(overview);
filter.offerChoices(overview);
if (current) view.show(current, remembered("step") ? Number(remembered("step")) || 0 : null);
await search(true);
list.reveal(current);
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  await refresh();
}
