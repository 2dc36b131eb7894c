"""What `dgjit info` says of engines, in an environment of stand-ins that fail if they are imported."""

import subprocess
import sys
from pathlib import Path

import pytest

import _dgjit_command

SITE = Path(_dgjit_command.__file__).parents[1]
TRAP = "raise SystemExit('imported')\n"
OURS = {"deep_gemm/__init__.py": TRAP + (SITE / "deep_gemm/__init__.py").read_text(), "deep_gemm/_dense.py": ""}
THEIRS = {"deep_gemm/__init__.py": TRAP, "deep_gemm/_C.so": ""}
USES = "can use dgjit on a Hopper GPU"


class Machine:
    def __init__(self, home):
        self.home = home
        self.site = home / "site"
        self.install("torch", "2.11.0")
        (self.site / "_dgjit_command").symlink_to(SITE / "_dgjit_command")
        self.install("dgjit", "0.1.0")
        (self.site / "dgjit/dgjit").symlink_to(SITE / "dgjit/dgjit")
        self.install_nvcc("12.9")

    def install(self, name, version, files=None, site=None):
        site = site or self.site
        files = files or {f"{name}/__init__.py": TRAP}
        about = f"{name.replace('-', '_')}-{version}.dist-info"
        record = "".join(f"{file},,\n" for file in files)
        metadata = {f"{about}/METADATA": f"Name: {name}\nVersion: {version}\n", f"{about}/RECORD": record}
        for file, text in (files | metadata).items():
            (site / file).parent.mkdir(parents=True, exist_ok=True)
            (site / file).write_text(text)

    def install_ours(self):
        self.install("deep_gemm", "2.6.1+dgjit", OURS)

    def install_nvcc(self, release):
        nvcc = self.home / "cuda/bin/nvcc"
        nvcc.parent.mkdir(parents=True, exist_ok=True)
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
        nvcc.chmod(0o755)

    def run(self, *arguments, **variables):
        usual = {"HOME": self.home, "PYTHONPATH": self.site, "PATH": self.home / "cuda/bin"}
        command = [sys.executable, "-S", "-c", "import _dgjit_command; _dgjit_command.main()", *arguments]
        return subprocess.check_output(command, cwd=self.home, env=usual | variables, text=True)

    def info(self, subject, **variables):
        """The section on an engine, or else on Python."""
        python, *engines = self.run("info", **variables).partition("\nPython: ")[2].split("\nEngine:  ")
        return next((section for section in engines if section.startswith(subject)), python)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def serving(machine):
    machine.install_ours()
    machine.install("vllm", "0.36.0")
    machine.install("sglang", "1.0.1")
    return machine


def test_nothing_installed(machine):
    (machine.site / "vllm").mkdir()
    report = machine.run("info")
    assert "deep_gemm is not installed" in report
    assert report.endswith(
        "".join(f"Engine:  {name} is not installed\n" for name in ("vLLM", "SGLang", "transformers"))
    )
    assert "Engine" not in machine.run("info", "--help")


def test_the_bare_executable_says_that_it_did_not_look():
    assert "Engines: not looked for" in subprocess.check_output([SITE / "dgjit/dgjit", "info"], text=True)


def test_only_transformers_never_uses_our_deep_gemm(serving):
    serving.install("transformers", "5.17.0")
    assert f"deep_gemm is dgjit's, in {serving.site}/deep_gemm." in serving.info("Python")
    assert f"vLLM 0.36.0 {USES}" in serving.info("vLLM")
    assert f"SGLang 1.0.1 {USES}" in serving.info("SGLang")
    assert "transformers 5.17.0 does not use dgjit" in serving.info("transformers")
    assert "may differ" not in serving.run("info")


def test_another_version_is_named_as_such(machine):
    machine.install("vllm", "0.37.0")
    assert "That is how 0.36.0 behaves" in machine.info("vLLM 0.37.0 does not use dgjit")
    (machine.site / "sglang.py").write_text(TRAP)
    assert "SGLang of unknown version" in machine.info("SGLang")


def test_each_plugin_is_named_with_what_keeps_it_away(serving):
    assert "Plugin: not found" in serving.info("vLLM")
    entry_points = next(SITE.glob("dgjit-*.dist-info")) / "entry_points.txt"
    (serving.site / "dgjit-0.1.0.dist-info/entry_points.txt").symlink_to(entry_points)
    serving.install("transformers", "5.99.0")
    assert "Plugin: pass --quantization dgjit." in serving.info("vLLM", VLLM_PLUGINS="other,dgjit")
    assert "Plugin: left out by VLLM_PLUGINS=." in serving.info("vLLM", VLLM_PLUGINS="")
    assert "Plugin: pass --quantization dgjit." in serving.info("SGLang", SGLANG_PLUGINS="")
    assert "Plugin: left out by SGLANG_PLUGINS=other." in serving.info("SGLang", SGLANG_PLUGINS="other")
    assert "Plugin: tested only with 5.17.0" in serving.info("transformers")
    assert "Plugin: import dgjit.plugins.transformers" in serving.info("transformers", DG_ALLOW_UNTESTED_ENGINE="1")


def test_anothers_deep_gemm(machine):
    machine.install("sglang", "1.0.1")
    machine.install("sgl-deep-gemm", "0.3.0", THEIRS)
    assert "deep_gemm is another's (sgl-deep-gemm 0.3.0)" in machine.info("Python")
    assert "pip uninstall sgl-deep-gemm, then" in machine.info("Python")
    assert "does not use dgjit" in machine.info("SGLang")


@pytest.mark.parametrize("ours_last", [False, True])
def test_a_mixture_follows_the_last_install(serving, ours_last):
    serving.install("sgl-deep-gemm", "0.3.0", THEIRS)
    if ours_last:
        serving.install_ours()
    assert "a mixture of dgjit's and sgl-deep-gemm 0.3.0" in serving.info("Python")
    assert "pip uninstall deep_gemm sgl-deep-gemm" in serving.info("Python")
    assert (USES in serving.info("SGLang")) == ours_last


def test_files_copied_in_by_hand_make_a_mixture(serving):
    (serving.site / "deep_gemm/_C.so").touch()
    assert "a mixture of dgjit's and files that no package lists" in serving.info("Python")


def test_uninstalling_half_of_a_mixture_breaks_the_rest(serving):
    (serving.site / "deep_gemm/__init__.py").unlink()
    assert "has no __init__.py" in serving.info("Python")
    assert "does not use dgjit" in serving.info("vLLM")


def test_another_earlier_on_the_path_hides_ours(serving):
    serving.install("deep_gemm", "2.9.4", THEIRS, serving.home / "first")
    path = f"{serving.home}/first:{serving.site}"
    assert "It hides dgjit's" in serving.info("Python", PYTHONPATH=path)
    assert "does not use dgjit" in serving.info("vLLM", PYTHONPATH=path)


@pytest.mark.parametrize(
    ("engine", "variables", "reason"),
    [
        ("vLLM", {"VLLM_USE_DEEP_GEMM": "0"}, "VLLM_USE_DEEP_GEMM=0 turns deep_gemm off"),
        ("vLLM", {"VLLM_USE_DEEP_GEMM": "yes"}, "must be an integer"),
        ("vLLM", {"CUDA_HOME": "absent"}, "there is no absent."),
        ("vLLM", {"CUDA_PATH": "site"}, "there is no site/bin/nvcc."),
        ("vLLM", {"DG_JIT_NVCC_COMPILER": "\x1b"}, "there is no \\x1b."),
        ("SGLang", {"SGLANG_ENABLE_JIT_DEEPGEMM": "False"}, "=False turns deep_gemm off"),
        ("SGLang", {"SGLANG_ENABLE_JIT_DEEPGEMM": "2"}, "must be true or false"),
    ],
)
def test_variables_that_keep_an_engine_away(serving, engine, variables, reason):
    section = serving.info(engine, **variables)
    assert "does not use dgjit" in section
    assert reason in section


@pytest.mark.parametrize(("release", "serves"), [("12.8", False), ("12.10", True), ("13.0", True), ("?", True)])
def test_vllm_wants_a_recent_nvcc(serving, release, serves):
    serving.install_nvcc(release)
    assert (USES if serves else f"nvcc is {release}") in serving.info("vLLM")


@pytest.mark.parametrize(
    ("engine", "variables", "folder", "is_warmed"),
    [
        ("vLLM", {}, ".cache/vllm/deep_gemm", False),
        ("vLLM", {"VLLM_CACHE_ROOT": "~/root"}, "root/deep_gemm", False),
        ("vLLM", {"DG_JIT_CACHE_DIR": "~/baked"}, "baked", True),
        ("SGLang", {"DG_JIT_CACHE_DIR": "~/baked"}, ".cache/sglang/deep_gemm", False),
        ("SGLang", {"DG_JIT_CACHE_DIR": "~/new:~/baked", "SGLANG_DG_CACHE_DIR": "~/new"}, "new", False),
        ("SGLang", {"SGLANG_CACHE_DIR": "~/root"}, "root/deep_gemm", False),
        ("SGLang", {"DG_JIT_CACHE_DIR": "~/site", "SGLANG_DG_CACHE_DIR": "~/site/"}, "site", True),
        ("SGLang", {"DG_JIT_CACHE_DIR": "~/baked", "SGLANG_DG_CACHE_DIR": ""}, ".cache/dgjit", False),
    ],
)
def test_the_cache_in_effect(serving, engine, variables, folder, is_warmed):
    section = serving.info(engine, **variables)
    assert f"Cache: {serving.home / folder}" in section
    assert ("It misses kernels warmed in" not in section) == is_warmed


def test_an_engines_cache_is_counted_or_refused(serving):
    serving.run("warmup", "--device", "h100", "quantize tokens=1 k=128", DG_JIT_CACHE_DIR="baked")
    assert "baked, 1 kernel," in serving.info("SGLang", SGLANG_DG_CACHE_DIR="baked")
    assert "Its calls will fail" in serving.info("SGLang", SGLANG_DG_CACHE_DIR='"baked"')
