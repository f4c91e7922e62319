"""The library runs on a torch that has neither TorchScript nor its own INT8."""

import os

WITHOUT = """
import sys
import torch
import torch._dynamo  # torch's own uses of those names are no concern of ours

for name in [name for name in sys.modules if name.startswith(("torch.ao.quantization", "torch.ao.nn.quantized"))]:
    sys.modules[name] = None
del torch.ao.quantization, torch.ao.nn.quantized
for name in ("script", "trace", "load", "save", "freeze", "optimized_execution", "ScriptModule", "ScriptFunction"):
    vars(torch.jit).pop(name, None)
vars(torch).pop("ScriptObject", None)
"""


def test_it_imports_and_measures_without_them(run_script, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/sitecustomize.py").write_text(WITHOUT)
    path = os.pathsep.join(filter(None, [str(tmp_path / "site-packages"), os.environ.get("PYTHONPATH")]))
    script = """
        import torch
        import benchmark_lib as bl
        from benchmark_lib.core import has_eager_int8, is_quantized
        from benchmark_lib.questions.tune.techniques import TorchInt8
        from benchmark_lib.questions.tune.variant import Case

        assert all(getattr(bl, name) for name in bl.__all__) and not has_eager_int8()
        model, x = torch.nn.Sequential(torch.nn.Linear(8, 4)), torch.ones(2, 8)
        for isolate in (True, False):
            result = bl.benchmark(model, x, devices="cpu", steps=3, max_time=0.05, strict=True, isolate=isolate)
            assert (result.size.num_params, result.compute.macs) == (36, 64) and not is_quantized(model)
        bl.sweep_batch_sizes(model, x, [1], store="store.jsonl", metrics="compute", strict=True, isolate=False)
        assert "does not have it" in TorchInt8().obstacle(Case(model, [bl.Inputs(x)]))
    """
    run_script(script, env=os.environ | {"PYTHONPATH": path})
