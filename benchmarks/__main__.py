"""Runs each workload for epistore, the limit and the peers, and writes the docs' figures."""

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
    codecs,
    feeding,
    gpu,
    ingesting,
    labels,
    lerobot,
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
from benchmarks.isolated import ROOT

SECTIONS = {
    section.__name__: section
    for section in (
        codecs.codecs,
        video.video,
        video.long_groups,
        checked_video.checked_video,
        lerobot.lerobot,
        feeding.feeding,
        past_memory.buffered_video,
        past_memory.larger_than_memory,
        checksums.checksums,
        past_memory.learning,
        bucket.bucket,
        gpu.gpu,
        serving.frames,
        serving.jpeg,
        serving.pusht,
        serving.vectors,
        sequences.sequences,
        release.against_release,
        small_rows.transitions,
        small_rows.priorities,
        sampling.relative_mix,
        sampling.goals,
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
    add("--write", action="store_true", help="with --only: also put them on the figures page")
    add("--lossy-peers", action="store_true", help="also LeRobot and stable-worldmodel")
    add("--pusht", type=Path, help="Diffusion Policy's PushT replay buffer")
    add(
        "--video-source", type=Path, action="append", default=[], help="a dataset to time ingest on"
    )
    add("--work", type=Path, help="keep the data here, on a real disk, for further runs (70 GB)")
    add("--seconds", type=float, default=1.5, help="timed per trial")
    add(
        "--rounds",
        type=int,
        default=3,
        help="of epistore and the limit, of which the median counts; tripled for vectors",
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
        writes = options.size == 1 and (options.write or not options.only)
        for name in options.only or SECTIONS:
            if (section := SECTIONS[name](options)) is None:
                print(f"{name}: skipped, for want of its data or hardware\n")
                continue
            print(section.markdown(), end="\n\n", flush=True)
            if writes:
                report.write_page(ROOT / "docs" / "figures.md", [section], options.footage)
            if writes and section.title == codecs.TITLE:
                codecs.draw(ROOT / "docs" / "speed.png", section)


if __name__ == "__main__":
    main()
