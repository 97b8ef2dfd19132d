#!/usr/bin/env python3
"""Times allreduce beside Gloo between network namespaces, over slow links and over long ones.

Run it as root on an otherwise idle machine. It needs what `hosts` needs, g++ and Debian's
libgloo-dev. The exit status is 1 if a target is missed.
"""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "peers"))

import drivers

MIB = 1 << 20
DELAY_MS = 2
# What TCP can carry over 1 Gbit/s, in MB/s: 1,448 bytes of each frame of 1,514.
LINK = 125 * 1448 / 1514


def milliseconds(hosts: str, size: int, op: str = "allreduce") -> tuple[float, float]:
    """Ours and Gloo's, with a rank for each digit of `hosts`."""
    places = [
        drivers.Host(f"10.77.0.{int(h) + 1}", ("ip", "netns", "exec", f"host{h}")) for h in hosts
    ]
    ours, gloo = (drivers.measure(name, places, op, [size])[0] / 1000 for name in ("auto", "gloo"))
    return ours, gloo


def row(what: str, ours: float, gloo: float, target: str = "", met: bool = True) -> bool:
    print(f"{what:<50} {ours:>9.2f} {gloo:>9.2f}  {target}{'' if met else '  MISSED'}", flush=True)
    return met


def rate(scale: int) -> list[bool]:
    size = 64 * MIB // scale
    name = f"{size / MIB:g} MiB"
    four, two, doubled = (milliseconds(hosts, size) for hosts in ("0123", "01", "0011"))
    ours, gloo = (size * 2 * 3 / 4 / time / 1000 for time in four)
    ratios = doubled[0] / two[0], doubled[1] / two[1]
    return [
        row(f"{name}, 4 hosts, ms", *four),
        row("  bus bandwidth, MB/s", ours, gloo),
        row(
            f"  % of the link's {LINK:.1f} MB/s",
            100 * ours / LINK,
            100 * gloo / LINK,
            ">= 90",
            ours >= 0.9 * LINK,
        ),
        row(f"{name}, 2 hosts with 1 rank each, ms", *two),
        row(f"{name}, 2 hosts with 2 ranks each, ms", *doubled),
        row("  ratio", *ratios, "<= 1.15", ratios[0] <= 1.15),
    ]


def delay(scale: int) -> list[bool]:
    size = 16 * MIB // scale
    small, large = milliseconds("0123", 8), milliseconds("0123", size)
    limit = 2 * DELAY_MS * 1.2
    return [
        row("8 B one way (half a ping-pong), ms", *milliseconds("01", 8, "pingpong")),
        row("8 B, 4 hosts, ms", *small, f"<= {limit}", small[0] <= limit),
        row(f"{size / MIB:g} MiB, 4 hosts, ms", *large, "<= Gloo", large[0] <= large[1]),
    ]


# Each suite, and the setting of `hosts` that it runs under.
SUITES = {"rate": (rate, "1gbit"), "delay": (delay, str(DELAY_MS))}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, help="default: both")
    parser.add_argument(
        "--check", action="store_true", help="only see that all runs: tiny sizes, no optimisation"
    )
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        met = SUITES[options.suite][0](64 if options.check else 1)
        return not (all(met) or options.check)

    drivers.build({"gloo"}, release=not options.check)
    failed = False
    for name in [options.suite] if options.suite else SUITES:
        setting = SUITES[name][1]
        print(f"\n{f'{name} {setting}':<50} {'allhands':>9} {'Gloo':>9}  target", flush=True)
        inside = [sys.executable, __file__, name, "--inside", *["--check"] * options.check]
        failed |= (
            subprocess.run([str(HERE / "hosts"), name, setting, *inside], check=False).returncode
            != 0
        )
    return failed


if __name__ == "__main__":
    sys.exit(main())
