"""Writes docs/figures.md anew, or with --only prints some tables or further measurements."""

import argparse
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import (
    access,
    bucket,
    checked_video,
    checks,
    checksums,
    exporting,
    feeding,
    gpu,
    ingesting,
    labels,
    many_parts,
    past_memory,
    recording,
    release,
    report,
    robot,
    sampling,
    scale,
    sequences,
    serving,
    small_rows,
    tables,
    video,
    viewer,
)
from benchmarks.figures import arrays, others
from benchmarks.figures import video as video_figures
from benchmarks.isolated import ROOT

FIGURES = video_figures.video, video_figures.codecs, arrays.arrays, others.others, feeding.feeding
SECTIONS = {
    section.__name__: section
    for section in (
        *FIGURES,
        video.writing_video,
        checked_video.checked_video,
        exporting.exporting,
        past_memory.buffered_video,
        past_memory.larger_than_memory,
        checksums.checksums,
        past_memory.learning,
        bucket.bucket,
        gpu.gpu,
        serving.frames,
        serving.jpeg,
        serving.vectors,
        sequences.sequences,
        release.against_release,
        sampling.relative_mix,
        robot.preprocessing,
        robot.augment,
        small_rows.statistics,
        access.cold,
        access.single_reads,
        ingesting.ingesting,
        tables.tables,
        recording.recording,
        scale.scale,
        past_memory.million_episodes,
        many_parts.many_parts,
        labels.labels,
        checks.planted_faults,
        checks.checking,
        viewer.viewer,
    )
}


def parse_options():
    parser = argparse.ArgumentParser("tools/bench", description=__doc__)
    add = parser.add_argument
    add("footage", nargs="?", type=Path, help="a video or a store to take frames from")
    add("--only", nargs="+", choices=SECTIONS, help="run only these sections")
    add("--lossy-peers", action="store_true", help="also LeRobot and stable-worldmodel")
    add("--pusht", type=Path, help="Diffusion Policy's PushT replay buffer")
    add(
        "--video-source", type=Path, action="append", default=[], help="a dataset to time ingest on"
    )
    add("--work", type=Path, help="keep the data here, on a real disk, for further runs (30 GB)")
    add("--seconds", type=float, default=1.5, help="timed per trial")
    add(
        "--rounds",
        type=int,
        default=3,
        help="of which the median counts",
    )
    add("--size", type=float, default=1, help="a share of the data, to try the command out")
    options = parser.parse_args()
    options.scaled = lambda count: max(2, round(count * options.size))
    options.video_sources = {path.name: path.resolve() for path in options.video_source}
    return options


def main():
    options = parse_options()
    with ExitStack() as stack:
        # Not the system's temporary folder, which is often in memory.
        scratch = options.work or stack.enter_context(tempfile.TemporaryDirectory(dir=os.curdir))
        options.work = Path(scratch).resolve()
        options.work.mkdir(parents=True, exist_ok=True)
        sections = []
        for name in options.only or [figure.__name__ for figure in FIGURES]:
            if (section := SECTIONS[name](options)) is None:
                print(f"{name}: skipped, for want of its data or hardware\n")
                continue
            print(section.markdown(), end="\n\n", flush=True)
            sections.append(section)
        if options.size == 1 and options.lossy_peers and options.pusht and not options.only:
            report.write_page(ROOT / "docs", sections, options)
        elif not options.only:
            print("docs/figures.md is left as it is: it needs --lossy-peers, --pusht and all data.")


if __name__ == "__main__":
    main()
