// Plays one episode. A step counts as shown only once every camera has drawn its frame of it.

/** @import { Episode } from "./types" */
import { Camera } from "./camera.js";

/** For a store that does not say. */
export const DEFAULT_FPS = 30;
// Slow decoding skips frames to keep time, but a wait for the server must not skip a scene.
const MAX_SECONDS_SKIPPED = 0.2;

export class Player {
  /** The step that the cameras show, or -1 before their first frames. */
  step = -1;
  isPlaying = false;
  speed = 1;
  #episode;
  #onChange;
  /** Where it should be, in steps and parts of one. */
  #position = 0;
  #isRunning = false;
  #isClosed = false;

  /**
   * @param {Episode} episode
   * @param {() => void} onChange
   */
  constructor(episode, onChange) {
    this.#episode = episode;
    this.#onChange = onChange;
    this.cameras = episode.cameras.map((field) => new Camera(episode, field));
  }

  /** @param {number} step Pauses there. */
  seek(step) {
    this.#position = Math.max(0, Math.min(Math.floor(step), this.#episode.length - 1));
    this.isPlaying = false;
    this.#run();
  }

  /** @param {number} steps From where it is going, so that no key press is lost on the way. */
  move(steps) {
    this.seek((this.isPlaying ? this.step : this.#position) + steps);
  }

  play() {
    if (this.#position >= this.#episode.length - 1) this.#position = 0;
    this.isPlaying = true;
    this.#run();
  }

  close() {
    this.#isClosed = true;
    for (const camera of this.cameras) camera.close();
  }

  async #run() {
    if (this.#isRunning) return;
    this.#isRunning = true;
    const last = this.#episode.length - 1;
    let time = null;
    while (this.isPlaying || this.step !== Math.floor(this.#position)) {
      const step = Math.floor(this.#position);
      if (step !== this.step) await this.#show(step);
      if (this.#isClosed) return;
      const now = this.isPlaying ? await new Promise(requestAnimationFrame) : null;
      if (this.isPlaying && now !== null && time !== null) {
        const seconds = Math.min((now - time) / 1000, MAX_SECONDS_SKIPPED);
        const rate = (this.#episode.fps ?? DEFAULT_FPS) * this.speed;
        this.#position = Math.min(this.#position + seconds * rate, last);
        this.isPlaying = this.#position < last;
      }
      time = now;
    }
    this.#isRunning = false;
    if (!this.#isClosed) this.#onChange();
  }

  /** @param {number} step */
  async #show(step) {
    const draws = await Promise.all(this.cameras.map((camera) => camera.prepare(step)));
    if (this.#isClosed) return;
    if (draws.map((draw) => draw()).includes(false)) this.isPlaying = false;
    this.step = step;
    this.#onChange();
    if (this.isPlaying) for (const camera of this.cameras) camera.fetchAhead(step);
  }
}
