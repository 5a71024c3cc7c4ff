"""`make search`: looks for a job that needs a larger card under moonpool than under either of PyTorch's settings."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

from bench_kit import LARGE_CARD_BYTES, MIB
from feeding import Job, compile_feed
from random_jobs import RandomJob, Request, peak_live_bytes

ALLOWED_SHARE, PAGE_MIB = 0.005, 20
ALLOWED_CALLS = 1.5  # in the mean, over those of expandable segments, on a large card
MOST_TRIES = 150  # in shrinking one job


def as_job(requests: list[Request], feed: Path) -> Job:
    lines = "".join(" ".join(map(str, request)) + "\n" for request in requests)
    return Job("a random job", lines.encode(), peak_live_bytes(requests), feed)


def pytorchs_card_mib(job: Job) -> int:
    card_mib = job.smallest_card_mib("expandable", int(job.run("expandable", "memory")["reserved"]) // MIB)
    return job.smallest_card_mib("PyTorch", card_mib) if job.fits("PyTorch", card_mib) else card_mib


def allowed_mib(card_mib: int) -> int:
    return int(card_mib * (1 + ALLOWED_SHARE)) + PAGE_MIB


def calls_over_expandable(job: Job, card_bytes: int) -> float:
    return job.run("moonpool", "memory", card_bytes)["calls"] / job.run("expandable", "memory", card_bytes)["calls"]


def shrink(requests: list[Request], feed: Path) -> list[Request]:
    """Leaves out ever shorter runs of blocks, for as long as moonpool still loses."""
    slots = [request.slot for request in requests if request.action == "a"]
    at, length = 0, len(slots) // 2
    for _ in range(MOST_TRIES):
        if at >= len(slots):
            at, length = 0, length // 2
        if not length:
            break
        dropped = set(slots[at : at + length])
        fewer = [request for request in requests if request.action not in "afu" or request.slot not in dropped]
        job = as_job(fewer, feed)
        if job.fits("moonpool", allowed_mib(pytorchs_card_mib(job))):
            at += length
        else:
            requests = fewer
            del slots[at : at + length]
    return requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--shrink", type=Path, metavar="FOLDER", help="shrink each job that loses, and save it there")
    options = parser.parse_args()
    ratios, calls, tight_calls, losses = [], [], [], 0
    with tempfile.TemporaryDirectory() as folder:
        feed = Path(folder, "feed")
        compile_feed(feed)
        for seed in range(options.first_seed, options.first_seed + options.count):
            requests = RandomJob(seed).requests
            job = as_job(requests, feed)
            if job.live_bytes > LARGE_CARD_BYTES // 4:
                continue
            theirs_mib = pytorchs_card_mib(job)
            loses = not job.fits("moonpool", allowed_mib(theirs_mib))
            ours_mib = job.smallest_card_mib("moonpool", 2 * theirs_mib if loses else allowed_mib(theirs_mib))
            ratios.append(ours_mib / theirs_mib)
            calls.append(calls_over_expandable(job, LARGE_CARD_BYTES))
            if job.fits("expandable", allowed_mib(theirs_mib)) and not loses:
                tight_calls.append(calls_over_expandable(job, allowed_mib(theirs_mib) * MIB))
            losses += loses
            if loses:
                print(f"seed {seed}: {ours_mib:,} MiB, where PyTorch needs {theirs_mib:,}", flush=True)
            if loses and options.shrink:
                options.shrink.mkdir(parents=True, exist_ok=True)
                (options.shrink / f"{seed}.txt").write_bytes(as_job(shrink(requests, feed), feed).requests)
    mean = sum(ratios) / len(ratios)
    print(f"Smallest card over PyTorch's: mean {mean:.4f}, worst {max(ratios):.4f}")
    for card, each in (("large", calls), ("full", tight_calls)):
        if each:
            summary = f"mean {geometric_mean(each):.2f}, worst {max(each):.2f}"
            print(f"Driver calls over those of expandable segments, on a {card} card: {summary}")
    print(f"{len(ratios) - losses} passed, {losses} failed")
    sys.exit(1 if losses or geometric_mean(calls) > ALLOWED_CALLS else 0)


if __name__ == "__main__":
    main()
