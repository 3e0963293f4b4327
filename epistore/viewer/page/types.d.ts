// What the server sends and takes. viewer/review.py is the other side.

/** The steps `start` to `stop - 1` hold the value. */
export type Span = [start: number, stop: number, value: string | boolean];

/** Counts the commits that the server has seen, so that a reply can be told to be older than a save. */
interface Versioned {
  version: number;
}

export interface Overview extends Versioned {
  path: string;
  /** Why nothing can be changed, or null. */
  readOnly: string | null;
  episodes: number;
  reviewed: number;
  rejected: number;
  /** What the list can be sorted and filtered by. */
  columns: string[];
  python: string;
  checks: Checks;
}

export interface Checks {
  /** Grows whenever the findings change. */
  version: number;
  share: number;
  running: boolean;
  error: string | null;
  /** For each kind of finding, how many episodes have one. */
  kinds: Record<string, number>;
}

export interface Filter {
  search: string;
  status: string;
  finding: string;
  sort: string;
  reverse: string;
}

export interface Listing extends Versioned {
  ids: string[];
  /** The attr `rejected` of each, or null. */
  rejected: unknown[];
}

export interface Finding {
  kind: string;
  start: number;
  stop: number;
  field: string | null;
  /** From 0 to 1. */
  severity: number;
  message: string;
}

/** The attrs that the page changes. */
export type Mark = "rejected" | "success" | "task";

export interface Row extends Versioned {
  id: string;
  number: number;
  length: number;
  return: string | null;
  hasCamera: boolean;
  marks: Record<Mark, unknown>;
  /** The other attrs as text, with those first that differ between episodes. */
  attrs: [name: string, text: string][];
  findings: Finding[];
}

export interface CameraField {
  name: string;
  height: number;
  width: number;
}

export interface CurveField {
  name: string;
  dimensions: number;
}

export interface Episode extends Row {
  fps: number | null;
  cameras: CameraField[];
  curves: CurveField[];
  /** For each field of text or flags, spans that cover the episode. */
  bands: [field: string, spans: Span[]][];
}

export interface Curves {
  names: string[];
  /** How many steps a point stands for. Above 1, points are the lows and highs of bins in turn. */
  width: number;
  steps: number[];
  lines: (number | null)[][];
  /** The steps at which a value is NaN or infinite, or a step in each such bin. */
  notFinite: number[];
}

/** One camera's frames of the steps `start` to `stop - 1`. */
export interface Stretch {
  start: number;
  stop: number;
  /** Packets of video in the order of decoding, or else an image file for each step. */
  pieces: Uint8Array<ArrayBuffer>[];
  video: Video | null;
  /** How the picture differs from the stored values, such as the range that depth is drawn in. */
  remark: string;
}

export interface Video {
  codec: string;
  description: number[] | null;
  colorSpace: VideoColorSpaceInit;
  /** Quarter turns anticlockwise, after which left and right may be swapped. */
  turns: number;
  isMirrored: boolean;
  /** For each packet, its place in the order of display, and whether it is a keyframe. */
  orders: number[];
  keys: boolean[];
  /** For each step, the order of its frame, and the packet at which decoding starts. */
  shown: number[];
  keyframes: number[];
}

/** One act of judging. It is saved only if the store still holds what it has as `before`. */
export interface Change {
  summary: string;
  attrs: { id: string; name: Mark; before: unknown; after: unknown }[];
  labels: { id: string; length: number; field: string; before: Span[]; after: Span[] }[];
}
