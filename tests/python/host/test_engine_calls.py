"""Binds each use of `deep_gemm` in the engines' own source to our signatures, so that drift shows.

An engine is read where it is installed, or else from its wheel in build/engines/. It is never imported.
"""

import importlib.util
import inspect
import zipfile
from fnmatch import fnmatch
from pathlib import Path

import pytest

import deep_gemm
import dgjit
from call_sites import UNKNOWN, Finder, Use
from wheels import pins, wheel_of

PINS = pins("engines.txt")

MAKERS = ("deep_gemm.SymmBuffer", "deep_gemm.get_symm_buffer_for_mega_moe")
# transformers loads a build of DeepGEMM from its Hub, under another name.
LOADERS, GETTERS = {"lazy_load_kernel": "deep-gemm"}, ("resolve_internal_import",)
STAND_INS = {
    "sglang.kernels.ops.moe.moe_fused_gate.moe_fused_gate": "dgjit.moe_fused_gate",
    "sglang.kernels.ops.attention.dsv4.attn.fused_store_cache": "dgjit.fused_store_cache",
}
# Source that is no use of ours: a bundled DeepGEMM, and SGLang's backend for SAIL accelerators, which have their own.
IGNORED = ("vllm/third_party/*", "sglang/srt/hardware_backend/sail/*")

VLLM_MEGA_MOE = "vllm/model_executor/layers/fused_moe/*mega*moe.py"
SGLANG_MEGA_MOE = "sglang/srt/layers/moe/mega_moe*.py"

# For each reason, the files and what does not bind in them, as `mismatches` spells it.
NOT_ON_HOPPER = {
    "Sparse logits, Mega Gate, Mega mHC and the dual pre-norm GEMM are chosen only for Blackwell": {
        "vllm/*": """
            fp8_fp4_sparse_mqa_logits fp8_fp4_paged_sparse_mqa_logits get_sparse_mqa_logits_metadata
            get_paged_sparse_mqa_logits_metadata bf16_mega_gate get_bf16_mega_gate_config mega_mhc""",
        "sglang/*": """
            fp8_fp4_paged_sparse_mqa_logits get_paged_sparse_mqa_logits_metadata bf16_mega_gate mega_mhc
            tf32_hc_prenorm_gemm_dual""",
    },
    "Locality domains are the dies of a Blackwell": {
        VLLM_MEGA_MOE: "localize destroy_localizer get_num_locality_domains is_localization_available",
        SGLANG_MEGA_MOE: "localize destroy_localizer utils.mlopart",
        "sglang/srt/layers/quantization/mxfp4.py": "localize",
    },
    "DeepGEMM has Mega MoE for NVFP4 and BF16 only on Blackwell": {
        "vllm/*": """
            bf16_mega_moe nvfp4_mega_moe fp4_fp4_mega_moe NVFP4SymmBuffer get_block_m_for_nvfp4_mega_moe
            buffer.x_scales buffer.shared_l1_acts fp8_fp4_mega_moe(l1_alpha=) fp8_fp4_mega_moe(l2_alpha=)
            fp8_fp4_mega_moe(l2_activation_scale=) fp8_fp4_mega_moe(use_x_scales=)""",
        "sglang/*": """
            bf16_mega_moe nvfp4_mega_moe utils.math.transform_ue4m3_sf_into_required_layout buffer.x_scales
            fp8_fp4_mega_moe(l1_alphas=) fp8_fp4_mega_moe(l2_alphas=) fp8_fp4_mega_moe(l2_act_scales=)
            fp8_fp4_mega_moe(use_x_scales=) fp8_fp4_mega_moe(weight_layout=)""",
    },
    "On Hopper, vLLM refuses a norm after the experts, and fuses no BF16 shared expert": {
        VLLM_MEGA_MOE: """
            get_symm_buffer_for_mega_moe(with_post_expert_norm=) fp8_fp4_mega_moe(post_expert_norm_eps=)
            fp8_fp4_mega_moe(post_expert_norm_scales=) get_symm_buffer_for_mega_moe(shared_dtype=)
            fp8_fp4_mega_moe(x_bf16=)""",
    },
    "On Hopper, SGLang's Mega MoE is `fp8_mega_moe` alone": {
        SGLANG_MEGA_MOE: """
            mega_moe_pre_dispatch get_block_m_for_mega_moe(global_num_tokens=)
            fp8_fp4_mega_moe(combine_epilogue=) fp8_fp4_mega_moe(global_num_tokens=)""",
        "sglang/srt/layers/quantization/*": "transform_weights_for_mega_moe(mma_type=)",
    },
    "A model's own Mega MoE, written for Blackwell's kernels": {
        "vllm/models/muse_spark/*": "SymmBuffer(base=)",
        "vllm/models/step5/*": "_C mega",
        "sglang/*/ergo_mega_moe.py": """
            mega fp8_fp4_mega_moe(broadcast_y=) fp8_fp4_mega_moe(post_expert_norm=)
            fp8_fp4_mega_moe(post_expert_norm_eps=) fp8_fp4_mega_moe(post_expert_norm_weight=)""",
        "sglang/*/inkling2_*": "_C mega mega_moe_pre_dispatch fp8_fp4_mega_moe(broadcast_y=)",
        "sglang/*/kimi_k3.py": """
            mega_moe_pre_dispatch MegaMoECombineEpilogue fp8_fp4_mega_moe(combine_epilogue=)
            fp8_fp4_mega_moe(global_num_tokens=)""",
        "sglang/*/minimax_m3.py": "MegaMoECombineEpilogue",
        "sglang/*/muse_spark_megamoe.py": "mega_moe_pre_dispatch",
    },
}
# Calls that must be found, so that a wrapper which the finder cannot follow does not pass for having none.
LANDMARKS = {
    "sglang": "fp8_gemm_nt fp8_m_grouped_gemm_nt_masked fp8_mqa_logits fp8_paged_mqa_logits moe_fused_gate "
    "fused_store_cache",
    "transformers": "fp8_fp4_gemm_nt m_grouped_fp8_fp4_gemm_nt_contiguous per_token_cast_to_fp8",
    "vllm": "fp8_gemm_nt m_grouped_fp8_gemm_nt_contiguous fp8_einsum fp8_fp4_mqa_logits fp8_fp4_paged_mqa_logits",
}


def read_engine(engine):
    if spec := importlib.util.find_spec(engine):
        folder = Path(spec.origin).parent
        return {str(path.relative_to(folder.parent)): path.read_text("utf-8") for path in folder.rglob("*.py")}
    with zipfile.ZipFile(wheel_of(engine, "engines.txt")) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist() if name.endswith(".py")}


def resolve(name):
    """Returns what the name stands for and None, or else None and the name up to its first missing part."""
    root, *parts = name.split(".")
    found, path = {"deep_gemm": deep_gemm, "dgjit": dgjit}[root], []
    for part in parts:
        path.append(part.removesuffix("()"))
        try:
            found = getattr(found, path[-1])
        except AttributeError:
            return None, ".".join(path)
        if part.endswith("()"):
            found, path = deep_gemm.SymmBuffer(None, 8, 1, 2, 128, 128), ["buffer"]
    return found, None


def mismatches(use):
    """Returns them as a missing `name` or `buffer.name`, an unknown `name(keyword=)`, too many or too few arguments
    as `name(...)`, and `name(parameter=variable)` for a variable that is named like another of the parameters.
    """
    function, missing = resolve(use.name)
    if missing:
        return {missing}
    if use.positional is None or not (inspect.isfunction(function) or inspect.isclass(function)):
        return set()
    name, signature = use.name.rpartition(".")[2], inspect.signature(function)
    # What lands in a `**` parameter is only there to be refused.
    named = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    names = [parameter.name for parameter in named]
    found = {f"{name}({keyword}=)" for keyword in use.keywords.difference(names)}
    if UNKNOWN in use.positional:
        return found | {f"{name}(*{UNKNOWN})"}
    try:
        signature.bind(*use.positional, **dict.fromkeys(use.keywords.intersection(names)))
    except TypeError:
        return found | {f"{name}(...)"}
    for given, parameter in zip(use.positional, named, strict=False):
        is_told_by_type = name.endswith("mqa_logits") and parameter.default is not parameter.empty
        if given in names and given != parameter.name and not is_told_by_type:
            found.add(f"{name}({parameter.name}={given})")
    return found


def compare(uses, exceptions):
    """Returns the mismatches that are not among the exceptions, and the exceptions that are no mismatches."""
    listed = {(files, name) for files, names in exceptions for name in names.split()}
    unlisted, stale = set(), set(listed)
    for use in uses:
        for mismatch in mismatches(use):
            entries = {(files, name) for files, name in listed if name == mismatch and fnmatch(use.file, files)}
            stale -= entries
            if not entries:
                unlisted.add(f"{use.file}:{use.line}: {mismatch}")
    return sorted(unlisted), sorted(stale)


@pytest.mark.parametrize("engine", PINS)
def test_every_use_binds_or_is_a_known_exception(gpu, engine):
    files = {file: text for file, text in read_engine(engine).items() if not any(fnmatch(file, x) for x in IGNORED)}
    uses = Finder(files, "deep_gemm", MAKERS, LOADERS, GETTERS, STAND_INS).uses()
    called = {use.name.rpartition(".")[2] for use in uses if use.positional is not None}
    assert called >= set(LANDMARKS[engine].split())
    unlisted, stale = compare(
        uses, [entry for found in NOT_ON_HOPPER.values() for entry in found.items() if entry[0].startswith(engine)]
    )
    assert not unlisted, "\n".join(["These do not bind:", *unlisted])
    assert not stale, f"These bind, or are used no more: {stale}"


@pytest.mark.parametrize(
    ("name", "positional", "keywords", "expected"),
    [
        ("bf16_gemm_nt", ("a", "b", "out"), {"c"}, None),
        ("bf16_gemm_nt", ("a", "b"), (), "bf16_gemm_nt(...)"),
        ("bf16_gemm_nt", ("",) * 6, (), "bf16_gemm_nt(...)"),
        ("bf16_gemm_nt", ("",) * 4, {"c"}, "bf16_gemm_nt(...)"),
        ("bf16_gemm_nt", ("",) * 3, {"epilogue"}, "bf16_gemm_nt(epilogue=)"),
        ("bf16_gemm_nt", ("",) * 3, {UNKNOWN}, "bf16_gemm_nt(?=)"),
        ("bf16_gemm_nt", (UNKNOWN,), (), "bf16_gemm_nt(*?)"),
        ("bf16_gemm_nt", ("", "", "", "compiled_dims"), (), "bf16_gemm_nt(c=compiled_dims)"),
        ("fp8_fp4_mqa_logits", (*[""] * 5, "max_seqlen_k"), (), None),
        ("get_symm_buffer_for_mega_moe", ("",) * 6, {"base"}, "get_symm_buffer_for_mega_moe(base=)"),
        ("utils.layout.absent.more", None, (), "utils.layout.absent"),
        ("get_symm_buffer_for_mega_moe().x_sf", None, (), None),
        ("get_symm_buffer_for_mega_moe().handle", None, (), "buffer.handle"),
    ],
)
def test_what_counts_as_a_mismatch(gpu, name, positional, keywords, expected):
    assert mismatches(Use("a.py", 1, f"deep_gemm.{name}", positional, frozenset(keywords))) == {expected} - {None}


def test_an_exception_holds_only_for_its_files_and_while_it_is_needed():
    uses = [Use("a.py", 1, "deep_gemm.absent"), Use("b.py", 2, "deep_gemm.absent"), Use("a.py", 3, "deep_gemm.align")]
    assert compare(uses, [("a.*", "absent align gone")]) == (["b.py:2: absent"], [("a.*", "align"), ("a.*", "gone")])
