// The episode that is open: its heading, cameras, controls and timeline.

/** @import { Episode } from "./types" */
/** @import { Saves } from "./saves.js" */
import { remember } from "./address.js";
import * as api from "./api.js";
import { byId, make } from "./dom.js";
import { DEFAULT_FPS, Player } from "./player.js";
import { Timeline } from "./timeline.js";
import { counted, errorText, numeral, stepsText } from "./wording.js";

/** @typedef {{ episode: Episode, player: Player, timeline: Timeline }} Open */

/** Dispatches "change" when the episode, its selection or what the store holds of it changes. */
export class EpisodeView extends EventTarget {
  /** @type {Open | null} Null until its first frames show, so that no key judges it unseen. */
  open = null;
  /** @type {Open | null} */
  #loaded = null;
  /** @type {object} Stands for the latest request. The replies to earlier ones are dropped. */
  #request = {};
  /** Whether the next episode starts by itself, which it does unless this one was paused. */
  #plays = true;
  #speed = byId("speed", HTMLSelectElement);
  #saves;
  #filterBy;

  /**
   * @param {Saves} saves
   * @param {(name: string, value: string) => void} filterBy
   */
  constructor(saves, filterBy) {
    super();
    this.#saves = saves;
    this.#filterBy = filterBy;
    saves.addEventListener("change", () => this.#render());
    this.#speed.onchange = () => this.changeSpeed(0);
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.#loaded?.timeline.redraw();
  }

  /**
   * @param {string} id
   * @param {number | null} step Where it is paused.
   */
  async show(id, step = null) {
    const request = this.#leave();
    remember({ episode: id, step: "" });
    const episode = await api.episode(id).catch(errorText);
    if (request !== this.#request) return;
    if (typeof episode === "string") return this.showNone(episode);
    const player = new Player(episode, () => this.#showStep());
    if (step === null && this.#plays) player.play();
    else player.seek(step ?? 0);
    const timeline = new Timeline(episode, player.seek.bind(player), () => this.#renderRange());
    this.#loaded = { episode, player, timeline };
    byId("cameras").replaceChildren(...player.cameras.map((camera) => camera.element));
    byId("episode").hidden = false;
    byId("no-episode").hidden = true;
    this.changeSpeed(0);
    this.#render();
  }

  /** @param {string} reason */
  showNone(reason) {
    this.#leave();
    byId("episode").hidden = true;
    Object.assign(byId("no-episode"), { hidden: false, textContent: reason });
  }

  /** Takes in what the store holds now, and keeps the place. */
  async refresh() {
    const loaded = this.#loaded;
    if (!loaded) return;
    const episode = await api.episode(loaded.episode.id).catch(() => null);
    if (loaded !== this.#loaded) return;
    if (episode?.length !== loaded.episode.length) return this.show(loaded.episode.id);
    if (episode.version >= loaded.episode.version) loaded.episode = episode;
    this.#render();
  }

  togglePlaying() {
    const player = this.#loaded?.player;
    this.#plays = !player?.isPlaying;
    if (this.#plays) player?.play();
    else player?.move(0);
  }

  /** @param {number} by So many places along the choice of speeds. */
  changeSpeed(by) {
    const speed = this.#speed;
    speed.selectedIndex = Math.max(0, Math.min(speed.selectedIndex + by, speed.length - 1));
    if (this.#loaded) this.#loaded.player.speed = Number(speed.value);
  }

  #leave() {
    byId("task").blur(); // which saves what was typed, while its episode is still the open one
    this.#loaded?.player.close();
    this.#loaded?.timeline.close();
    this.open = this.#loaded = null;
    byId("episode").ariaBusy = "true";
    this.#request = {};
    return this.#request;
  }

  #showStep() {
    if (!this.#loaded) return;
    const { episode, player, timeline } = this.#loaded;
    const { step, isPlaying } = player;
    timeline.showStep(step);
    byId("step").textContent = numeral(step);
    byId("time").textContent = episode.fps ? `${(step / episode.fps).toFixed(2)} s` : "";
    Object.assign(byId("play"), { ariaLabel: isPlaying ? "Pause" : "Play" });
    const isAtAnEnd = step === 0 || step === episode.length - 1;
    remember({ step: isPlaying || isAtAnEnd ? "" : String(step) });
    if (this.open) return;
    this.open = this.#loaded;
    byId("episode").ariaBusy = "false";
    this.dispatchEvent(new Event("change"));
  }

  #render() {
    if (!this.#loaded) return;
    const { episode, timeline } = this.#loaded;
    byId("title").textContent = `Episode ${episode.number}`;
    byId("last-step").textContent = numeral(episode.length - 1);
    const facts = [counted(episode.length, "step")];
    if (episode.return !== null) facts.push(`return ${episode.return}`);
    if (!episode.fps) facts.push(`no rate given, played at ${DEFAULT_FPS} a second`);
    const attrs = episode.attrs.map(([name, text]) => {
      const title = `${name}: ${text}\nClick for the episodes that have the same`;
      const onclick = () => this.#filterBy(name, text);
      return make("button", { title, onclick }, make("span", {}, name), ` ${text}`);
    });
    const id = make("p", { className: "id" }, make("span", {}, "id "), episode.id);
    byId("attrs").replaceChildren(...facts.map((fact) => make("p", {}, fact)), id, ...attrs);
    timeline.show(episode.findings, this.#saves.bands(episode));
    this.#renderRange();
  }

  #renderRange() {
    const timeline = this.#loaded?.timeline;
    const selection = timeline?.selection;
    byId("range").textContent = selection ? stepsText(...selection) : "Drag to select steps";
    byId("range").classList.toggle("empty", !selection);
    byId("zoom").ariaPressed = String(timeline?.isZoomed);
    this.dispatchEvent(new Event("change"));
  }
}
