// One camera of one episode: it fetches stretches of frames, and draws the frame of a step.

/** @import { CameraField, Episode, Stretch, Video } from "./types" */
import * as api from "./api.js";
import { Decoding } from "./decoding.js";
import { make } from "./dom.js";
import { errorText } from "./wording.js";

const STRETCHES_KEPT = 8;
// Up to here the cells of a grid world are drawn sharp. Larger frames are smoothed.
const MAX_BLOCKY_SIDE = 48;

export class Camera {
  #episode;
  #name;
  #canvas;
  #remark = make("span", { className: "remark" });
  #problem = make("p", { className: "problem" });
  /** @type {Stretch[]} */
  #stretches = [];
  /** @type {{ step: number, done: Promise<unknown> } | null} */
  #fetchingAhead = null;
  /** @type {Decoding | null} */
  #decoding = null;
  #takesVideo = "VideoDecoder" in window;
  #closing = new AbortController();

  /**
   * @param {Episode} episode
   * @param {CameraField} field
   */
  constructor(episode, { name, height, width }) {
    this.#episode = episode;
    this.#name = name;
    this.#canvas = make("canvas", { width, height, role: "img", ariaLabel: name });
    this.#canvas.classList.toggle("blocky", Math.max(width, height) <= MAX_BLOCKY_SIDE);
    const caption = make("figcaption", {}, name.replace(/^frames\//, ""), this.#remark);
    this.element = make("figure", {}, this.#canvas, caption, this.#problem);
    this.element.style.setProperty("--ratio", String(width / height));
  }

  /**
   * Gets a step's frame ready, and returns what draws it, so that all cameras change together.
   * That returns false if it drew the cause of a failure instead.
   * @param {number} step
   * @returns {Promise<() => boolean>}
   */
  async prepare(step) {
    const { width, height } = this.#canvas;
    const context = this.#canvas.getContext("2d");
    try {
      const { stretch, image } = await this.#image(step);
      return () => {
        if (context) drawUpright(context, image, stretch.video);
        if (image instanceof ImageBitmap) image.close();
        this.element.dataset.sentAs = stretch.video ? "video" : "pictures";
        this.#remark.textContent = stretch.remark;
        this.#problem.textContent = "";
        return true;
      };
    } catch (error) {
      return () => {
        context?.clearRect(0, 0, width, height);
        this.#problem.textContent = errorText(error);
        return false;
      };
    }
  }

  /** @param {number} step Starts on the stretch that follows this step's. */
  fetchAhead(step) {
    const next = this.#held(step)?.stop ?? Infinity;
    if (next >= this.#episode.length || this.#held(next) || this.#fetchingAhead?.step === next)
      return;
    // If it fails, it is asked for again when it is needed, and the cause is shown then.
    this.#fetchingAhead = { step: next, done: this.#fetch(next).catch(() => {}) };
  }

  close() {
    this.#closing.abort();
    this.#decoding?.close();
  }

  /**
   * @param {number} step
   * @returns {Promise<{ stretch: Stretch, image: ImageBitmap | VideoFrame }>}
   */
  async #image(step) {
    if (!this.#held(step)) await this.#fetchingAhead?.done;
    const stretch = this.#held(step) ?? (await this.#fetch(step));
    this.#closing.signal.throwIfAborted();
    if (!stretch.video) {
      const file = new Blob([stretch.pieces[step - stretch.start]]);
      return { stretch, image: await createImageBitmap(file) };
    }
    try {
      if (!this.#decoding?.leadsTo(stretch, step)) {
        this.#decoding?.close();
        this.#decoding = new Decoding(stretch, stretch.video, step);
      }
      return { stretch, image: await this.#decoding.frame(step) };
    } catch {
      // Only trying tells what a browser can decode. The server decodes the rest.
      this.#decoding?.close();
      this.#takesVideo = false;
      return this.#image(step);
    }
  }

  /** @param {number} step */
  #held(step) {
    return this.#stretches.find(
      ({ start, stop, video }) => start <= step && step < stop && (this.#takesVideo || !video),
    );
  }

  /** @param {number} step */
  async #fetch(step) {
    const request = {
      id: this.#episode.id,
      camera: this.#name,
      step,
      takesVideo: this.#takesVideo,
    };
    const stretch = await api.stretch(request, this.#closing.signal);
    this.#stretches = [...this.#stretches.slice(1 - STRETCHES_KEPT), stretch];
    return stretch;
  }
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {ImageBitmap | VideoFrame} image
 * @param {Video | null} video The server has turned a picture already.
 */
function drawUpright(context, image, video) {
  const { width, height } = context.canvas;
  const { turns = 0, isMirrored = false } = video ?? {};
  context.setTransform(isMirrored ? -1 : 1, 0, 0, 1, width / 2, height / 2);
  context.rotate((-turns * Math.PI) / 2);
  const [across, down] = turns % 2 ? [height, width] : [width, height];
  context.drawImage(image, -across / 2, -down / 2, across, down);
  context.resetTransform();
}
