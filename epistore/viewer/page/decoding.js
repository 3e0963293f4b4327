// Decoding the store's own packets with WebCodecs. A <video> element cannot be held to one frame
// while it plays, nor several of them to each other. Here each frame comes with its number.

/** @import { Stretch, Video } from "./types" */

const PACKETS_QUEUED = 2;
// No codec reorders more, so with this many later frames in hand the wanted one was dropped.
const MAX_FRAMES_HELD = 32;

/** One pass through a stretch, forwards from a keyframe. */
export class Decoding {
  #stretch;
  #video;
  #decoder;
  #firstOrder;
  #nextPacket;
  #wanted = -1;
  /** @type {Map<number, VideoFrame>} By order: the wanted frame, and those decoded ahead of it. */
  #frames = new Map();
  /** @type {unknown} Why no more frames will come. */
  #end = null;
  #wake = () => {};

  /**
   * @param {Stretch} stretch
   * @param {Video} video
   * @param {number} step
   */
  constructor(stretch, video, step) {
    this.#stretch = stretch;
    this.#video = video;
    this.#nextPacket = this.#place(step).keyframe;
    this.#firstOrder = video.orders[this.#nextPacket];
    this.#decoder = new VideoDecoder({
      output: (frame) => {
        if (frame.timestamp < this.#wanted) frame.close();
        else this.#frames.set(frame.timestamp, frame);
        this.#wake();
      },
      error: (error) => this.#finish(error),
    });
    this.#decoder.ondequeue = () => this.#wake();
    this.#decoder.configure({
      codec: video.codec,
      colorSpace: video.colorSpace,
      optimizeForLatency: true,
      ...(video.description && { description: new Uint8Array(video.description) }),
      // Hardware is slow to start, and browsers have no software for HEVC.
      hardwareAcceleration: video.codec.startsWith("h") ? "no-preference" : "prefer-software",
    });
  }

  /**
   * Whether going on is the shortest way to a step.
   * @param {Stretch} stretch
   * @param {number} step
   */
  leadsTo(stretch, step) {
    if (stretch !== this.#stretch) return false;
    const { order, keyframe } = this.#place(step);
    return order >= this.#wanted && keyframe <= this.#nextPacket + PACKETS_QUEUED;
  }

  /**
   * A step's frame, which stays valid until the next call.
   * @param {number} step
   */
  async frame(step) {
    this.#wanted = this.#place(step).order;
    this.#releaseBefore(this.#wanted);
    for (;;) {
      const frame = this.#frames.get(this.#wanted);
      if (frame) return frame;
      if (this.#end) throw this.#end;
      if (this.#frames.size > MAX_FRAMES_HELD) throw new Error("the decoder dropped a frame");
      this.#feed();
      await new Promise((resolve) => {
        this.#wake = () => resolve(null);
      });
    }
  }

  close() {
    this.#releaseBefore(Infinity);
    if (this.#decoder.state !== "closed") this.#decoder.close();
    this.#finish(new Error("the decoder is closed"));
  }

  /** @param {number} step */
  #place(step) {
    const at = step - this.#stretch.start;
    return { order: this.#video.shown[at], keyframe: this.#video.keyframes[at] };
  }

  #feed() {
    const { pieces } = this.#stretch;
    while (this.#nextPacket < pieces.length && this.#decoder.decodeQueueSize < PACKETS_QUEUED) {
      const packet = this.#nextPacket++;
      const timestamp = this.#video.orders[packet];
      // A frame that is shown before the first keyframe needs packets from before it.
      if (timestamp >= this.#firstOrder) {
        const type = this.#video.keys[packet] ? "key" : "delta";
        this.#decoder.decode(new EncodedVideoChunk({ type, timestamp, data: pieces[packet] }));
      }
      if (this.#nextPacket === pieces.length) {
        const finish = (/** @type {unknown} */ cause) => this.#finish(cause);
        this.#decoder.flush().then(() => finish(new Error("the video has ended")), finish);
      }
    }
  }

  /** @param {unknown} cause */
  #finish(cause) {
    this.#end ??= cause;
    this.#wake();
  }

  /** @param {number} order */
  #releaseBefore(order) {
    for (const [each, frame] of this.#frames) {
      if (each >= order) continue;
      frame.close();
      this.#frames.delete(each);
    }
  }
}
