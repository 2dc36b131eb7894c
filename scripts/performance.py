#!/usr/bin/env python3
"""Fills in the figures of docs/performance.md and the README and draws the chart, from the files in docs/performance/.

CARD.csv is the output of `dgjit bench --csv`. CARD-recorded.csv holds peers' times and the hardware limit.
"""

from __future__ import annotations

import argparse
import csv
import math
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from xml.etree import ElementTree

CARDS = ("h100", "h200")
OURS, INVARIANT, LIMIT = "dgjit", "dgjit_invariant", "limit"
EASIER_PROBLEM = "cublaslt_tensor"

PEER_NAMES = {
    "cublas": "cuBLAS",
    "cublaslt_block": "cuBLASLt",
    "cublaslt_channel": "cuBLASLt",
    "deep_gemm": "DeepGEMM",
    "deep_gemm_mega_moe": "DeepGEMM's Mega MoE",
    "deep_gemm_fp8": "DeepGEMM in FP8",
    "deep_gemm_two_gemms": "DeepGEMM's two FP8 GEMMs",
    "humming": "Humming",
    "sglang": "SGLang",
    "sglang_1": "SGLang 1.0.1",
    "sglang_triton": "SGLang's Triton MoE",
    "torch": "PyTorch",
}

# A title, and a pattern for "OPERATOR key=value ... ". A case belongs to the first that matches.
WORKLOADS = (
    ("Expert layer, 1 token", r"moe_layer .* tokens=1 "),
    ("Expert layer, 16 to 128 tokens", r"moe_layer .* tokens=(16|128) "),
    ("Expert layer, 4096 tokens", r"moe_layer .* tokens=4096 "),
    ("Packed dense, 1 to 16 tokens", r"quant_dense .* m=(1|16) "),
    ("Packed dense, 128 tokens", r"quant_dense .* m=128 "),
    ("Packed dense, 4096 tokens", r"quant_dense .* m=4096 "),
    ("Packed masked groups, 4 rows", r"quant_masked .* rows=4 "),
    ("Packed masked groups, 64 rows", r"quant_masked .* rows=64 "),
    ("Packed contiguous groups", r"quant_contiguous "),
    ("FP8 dense, 1 to 16 tokens", r"fp8_dense m=(1|16) "),
    ("FP8 dense, 64 to 128 tokens", r"fp8_dense m=(64|128) "),
    ("FP8 dense, 512 tokens", r"fp8_dense m=512 "),
    ("FP8 dense, 4096 tokens", r"fp8_dense m=4096 "),
    ("BF16 dense, 1 to 128 tokens", r"bf16_dense m=(1|128) "),
    ("BF16 dense, 4096 tokens", r"bf16_dense m=4096 "),
    ("FP8 masked groups, 4 to 64 rows", r"fp8_masked .* rows=(4|20|64) "),
    ("FP8 masked groups, 192 to 1024 rows", r"fp8_masked .* rows=(192|1024) "),
    ("FP8 contiguous groups, 256 rows", r"fp8_contiguous .* rows=256 "),
    ("FP8 contiguous groups, 1024 to 8192 rows", r"fp8_contiguous .* rows=(1024|8192) "),
    ("MXFP4 masked groups, 4 to 64 rows", r"fp4_masked "),
    ("MXFP4 contiguous groups, 256 to 1024 rows", r"fp4_contiguous "),
    ("Batched BF16", r"bhr_hdr_bhd "),
    ("Batch-reduced BF16", r"bmk_bnk_mn "),
    ("FP8 weight gradient", r"fp8_wgrad "),
    ("Mega MoE in MXFP4, 16 to 256 tokens", r"moe_fp4 tokens=(16|80|256) "),
    ("Mega MoE in MXFP4, 768 to 4096 tokens", r"moe_fp4 tokens=(768|4096) "),
    ("Mega MoE in FP8, 16 to 256 tokens", r"moe_fp8 tokens=(16|80|256) "),
    ("Mega MoE in FP8, 768 to 4096 tokens", r"moe_fp8 tokens=(768|4096) "),
    ("Indexer logits, ragged", r"mqa_logits "),
    ("Indexer logits, paged", r"paged_mqa_logits "),
    ("Indexer top-k", r"topk_logits "),
    ("Pre-norm GEMM", r"hc_prenorm "),
    ("MoE gate", r"moe_gate "),
    ("KV-cache stores", r"kv_store_\w+ "),
    ("Quantizers", r"(swiglu_)?quantize "),
)

Times = dict[str, dict[str, float]]  # Microseconds by call, then by implementation.


class InputError(Exception):
    pass


@dataclass(frozen=True)
class Peer:
    name: str
    microseconds: float
    same_run: bool


@dataclass(frozen=True)
class Case:
    call: str
    microseconds: float
    peer: Peer | None
    limit: float | None
    invariant: float | None

    @property
    def speed_up(self) -> float | None:
        return self.peer.microseconds / self.microseconds if self.peer else None

    @property
    def share_of_limit(self) -> float | None:
        return self.limit / self.microseconds if self.limit else None


@dataclass(frozen=True)
class Workload:
    title: str
    cases: list[Case]
    unmeasured: int  # Cases that only peers have a time for.

    @property
    def speed_ups(self) -> list[float]:
        return [case.speed_up for case in self.cases if case.speed_up]


@dataclass(frozen=True)
class Card:
    device: str
    notes: dict[str, str]
    workloads: list[Workload]


def read_times(path: Path) -> tuple[Times, dict[str, str]]:
    """Returns the rows, and the notes: lines such as "# device: NAME"."""
    times: Times = {}
    notes: dict[str, str] = {}
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        row = next(csv.reader([line]))
        if line.startswith("#"):
            key, _, value = line[1:].partition(":")
            notes[key.strip()] = value.strip()
        elif any(row) and row[0] != "suite":
            try:
                operator, fields, implementation, microseconds = row
                if not 0 < float(microseconds) < math.inf:
                    raise ValueError
            except ValueError:
                raise InputError(f"{path}:{number}: expected suite,case,impl,us with a positive time") from None
            times.setdefault(f"{operator} {fields}", {})[implementation] = float(microseconds)
    return times, notes


def fastest_peer(same_run: dict[str, float], recorded: dict[str, float]) -> Peer | None:
    peers = [
        Peer(PEER_NAMES.get(name, name), microseconds, times is same_run)
        for times in (same_run, recorded)
        for name, microseconds in times.items()
        if name not in (OURS, INVARIANT, LIMIT, EASIER_PROBLEM)
    ]
    return min(peers, key=lambda peer: peer.microseconds, default=None)


def title_of(call: str) -> str:
    return next((title for title, pattern in WORKLOADS if re.match(pattern, call + " ")), call.split()[0])


def read_card(data: Path, name: str) -> Card:
    measured_path, recorded_path = data / f"{name}.csv", data / f"{name}-recorded.csv"
    measured, notes = read_times(measured_path)
    recorded, recorded_notes = read_times(recorded_path) if recorded_path.exists() else ({}, notes)
    if "device" not in notes or recorded_notes.get("device") != notes["device"]:
        raise InputError(f'{measured_path}: needs the same "# device: NAME" line as {recorded_path.name}')
    if "tuned table" in notes:
        raise InputError(f"{measured_path}: was timed with a tuned table; set DG_JIT_TUNED_TABLE=none")
    cases = {
        call: Case(
            call,
            times[OURS],
            fastest_peer(times, recorded.get(call, {})),
            recorded.get(call, {}).get(LIMIT),
            times.get(INVARIANT),
        )
        for call, times in measured.items()
        if OURS in times
    }
    titles = dict.fromkeys([*(title for title, _ in WORKLOADS), *map(title_of, cases)])
    workloads = [
        Workload(
            title,
            [case for call, case in cases.items() if title_of(call) == title],
            sum(title_of(call) == title and call not in cases for call in recorded),
        )
        for title in titles
    ]
    return Card(notes["device"], notes, [each for each in workloads if each.cases or each.unmeasured])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def shown(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return geometric_mean(known) if known else None


def summary_cells(workload: Workload | None) -> list[str]:
    """One card's speed-up with its range, and its share of the limit."""
    if workload is None or not workload.cases:
        return ["not measured", ""]
    count, speed_ups = len(workload.cases), workload.speed_ups
    text = f"{geometric_mean(speed_ups):.2f} ({min(speed_ups):.2f}-{max(speed_ups):.2f})" if speed_ups else "no peer"
    if workload.unmeasured:
        text += f", {count} of {count + workload.unmeasured} cases"
    return [text, shown(mean_of(case.share_of_limit for case in workload.cases), ".0%")]


def case_row(case: Case) -> list[str]:
    peer = case.peer
    return [
        f"`{case.call}`",
        f"{case.microseconds:.2f}",
        f"{peer.microseconds:.2f}" if peer else "",
        f"{peer.name}, {'same run' if peer.same_run else 'recorded'}" if peer else "",
        shown(case.speed_up, ".2f"),
        shown(case.share_of_limit, ".0%"),
        shown(case.invariant, ".2f"),
    ]


def cases_table(card: Card) -> str:
    header = ["Call", "dgjit, µs", "Peer, µs", "Peer", "Speed-up", "Of the limit", "Batch-invariant, µs"]
    return table(header, (case_row(case) for workload in card.workloads for case in workload.cases))


def summary_section(cards: dict[str, Card]) -> str:
    """A row for each workload that has a peer or a limit, and two columns for each card."""
    by_title = [{each.title: each for each in card.workloads} for card in cards.values()]
    titles = dict.fromkeys(
        each.title
        for card in cards.values()
        for each in card.workloads
        if each.unmeasured or any(case.peer or case.limit for case in each.cases)
    )
    header = ["Workload", *(cell for name in cards for cell in (f"{name.upper()} speed-up", "Of its limit"))]
    rows = ([title, *(cell for card in by_title for cell in summary_cells(card.get(title)))] for title in titles)
    return table(header, rows)


def headline_section(card: Card) -> str:
    means = {each.title: geometric_mean(each.speed_ups) for each in card.workloads if each.speed_ups}
    best, worst = max(means, key=means.__getitem__), min(means, key=means.__getitem__)
    losses = sum(round(mean, 2) < 1 for mean in means.values())
    return (
        f"On an {card.device}, the speed-up over the fastest peer runs from {means[worst]:.2f} ({worst}) "
        f"to {means[best]:.2f} ({best}). dgjit is slower in {losses} of {len(means)} workloads."
    )


def invariance_section(card: Card) -> str:
    rows = []
    for workload in card.workloads:
        ratios = [case.invariant / case.microseconds for case in workload.cases if case.invariant]
        if ratios:
            rows.append([workload.title, f"{geometric_mean(ratios):.2f}", f"{max(ratios):.2f}"])
    return table(["Workload", "Mean", "Worst"], rows) if rows else "Not measured."


def overheads_section(card: Card) -> str:
    keys = [key for key in ("compile", "cached kernel ready", "warm call") if key in card.notes]
    return "\n".join(f"- {key.capitalize()}: {card.notes[key]}." for key in keys) or "Not measured."


CARD_SECTIONS = {"headline": headline_section, "invariance": invariance_section, "overheads": overheads_section}


def fill_page(page: str, cards: dict[str, Card]) -> str:
    """Replaces what stands between each <!-- summary --> or <!-- CARD SECTION --> and the next <!-- end -->."""

    def fill(match: re.Match[str]) -> str:
        marker, name, section = match.groups()
        if section is None:
            body = summary_section(cards)
        elif name in cards:
            body = CARD_SECTIONS[section](cards[name])
        else:
            body = f"dgjit has not been timed on an {name.upper()}."
        return f"{marker}\n\n{body}\n\n<!-- end -->"

    markers = rf"<!-- (?:summary|(\w+) ({'|'.join(CARD_SECTIONS)})) -->"
    return re.sub(rf"({markers}).*?<!-- end -->", fill, page, flags=re.DOTALL)


def draw_chart(card: Card) -> str:
    """A bar for each workload, from 1 to its mean speed-up on a log scale, and a line over its cases' range."""
    workloads = [each for each in card.workloads if each.speed_ups]
    if not workloads:
        raise InputError(f"no case on the {card.device} has a peer, so there is nothing to draw")
    width, left, right, top, row_height = 880, 330, 810, 64, 22
    bottom = top + row_height * len(workloads)
    low = min(0.5, *(min(each.speed_ups) for each in workloads))
    high = max(2.0, *(max(each.speed_ups) for each in workloads))
    size = {"width": str(width), "height": str(bottom + 34), "viewBox": f"0 0 {width} {bottom + 34}"}
    style = {"font-family": "sans-serif", "font-size": "13", "fill": "#1f2328"}
    svg = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", **size, **style})

    def add(tag: str, words: str | None = None, **attributes: float | str) -> None:
        written = {
            key.replace("_", "-"): value if isinstance(value, str) else f"{value:.1f}"
            for key, value in attributes.items()
        }
        ElementTree.SubElement(svg, tag, written).text = words

    def x_of(speed_up: float) -> float:
        return left + (right - left) * math.log(speed_up / low) / math.log(high / low)

    add("rect", width="100%", height="100%", fill="white")
    add("text", f"Speed-up over the fastest peer, {card.device}", x=16, y=26, font_size=16, font_weight="bold")
    add(
        "text", "Bar: geometric mean. Line: worst to best case. Left of 1, dgjit is slower.", x=16, y=46, fill="#59636e"
    )
    for tick in (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8):
        if low <= tick <= high:
            add("line", x1=x_of(tick), x2=x_of(tick), y1=top, y2=bottom, stroke="#1f2328" if tick == 1 else "#d1d9e0")
            add("text", f"{tick:g}", x=x_of(tick), y=bottom + 18, text_anchor="middle")
    for index, workload in enumerate(workloads):
        y, mean = top + row_height * (index + 0.5), geometric_mean(workload.speed_ups)
        start, end = sorted((x_of(1), x_of(mean)))
        add("text", workload.title, x=left - 12, y=y + 4, text_anchor="end")
        add("rect", x=start, y=y - 7, width=end - start, height=14, fill="#54aeff" if mean >= 1 else "#fb8f44")
        add("line", x1=x_of(min(workload.speed_ups)), x2=x_of(max(workload.speed_ups)), y1=y, y2=y, stroke="#1f2328")
        add("text", f"{mean:.2f}", x=width - 16, y=y + 4, text_anchor="end", font_weight="bold")
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def render(docs: Path) -> dict[Path, str]:
    data, pages = docs / "performance", (docs / "performance.md", docs.resolve().parent / "README.md")
    measured = [name for name in CARDS if (data / f"{name}.csv").exists()]
    if not measured:
        raise InputError(f"{data} holds no results: write one with dgjit bench --csv > {data / 'h100.csv'}")
    cards = {name: read_card(data, name) for name in measured}
    return {
        data / "chart.svg": draw_chart(cards[measured[0]]),
        **{page: fill_page(page.read_text(encoding="utf-8"), cards) for page in pages},
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is out of date")
    parser.add_argument("--cases", choices=CARDS, help="write nothing, and print each case of a card beside its peer")
    parser.add_argument("--docs", type=Path, default=Path(__file__).parent.parent / "docs", help="the docs folder")
    options = parser.parse_args()
    try:
        if options.cases:
            print(cases_table(read_card(options.docs / "performance", options.cases)))
            return 0
        for path, content in render(options.docs).items():
            if not options.check:
                path.write_text(content, encoding="utf-8")
            elif not path.exists() or path.read_text(encoding="utf-8") != content:
                print(f"{path} is out of date: run scripts/performance.py", file=sys.stderr)
                return 1
    except (InputError, OSError, UnicodeDecodeError) as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
