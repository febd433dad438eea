"""Neural reweighting and unfolding as plain HistFactory JSON, with a fast optimizer for pyhf."""

from importlib import import_module
from typing import Any

# Imported on first use: torch alone takes seconds, and fits don't need it.
_HOMES = {
    "errors": ["UserError"],
    "parallel": ["cluster"],
    "events.sample": ["Sample"],
    "results.variation": ["Variation", "load_variations"],
    "results.spectrum": ["Spectrum"],
    "reweight.reweighter": ["Reweighter"],
    "unfold.unfolder": ["Unfolder"],
    "unfold.objects.smearing": ["smear"],
    "workspace.files": ["load_workspace", "save_workspace", "mark_made_up", "made_up", "SignalPoint"],
    "workspace.build": ["build_workspace"],
    "workspace.modifiers": ["add_variation"],
    "results.prediction": ["Prediction", "Binned", "read_histogram"],
    "results.varied": ["Background", "DetectorVariation"],
    "results.grid": ["PredictionGrid"],
    "pipeline.grid": ["fit_grid"],
    "export.yoda": ["write_yoda"],
    "workspace.unfolded": ["spectrum_workspace", "add_spectrum"],
    "fitting.optimizer": ["NewtonOptimizer"],
    "fitting.inference": ["Inference", "fit"],
    "fitting.grid": ["limits"],
    "export.cabinetry": ["cabinetry_router", "to_cabinetry"],
    "export.hepdata": ["write_hepdata"],
    "export.onnx": ["write_onnx"],
    "export.root": ["write_histograms"],
    "export.tables": ["write_factors", "write_unfolded"],
    "report.figures": ["plot"],
    "pipeline.check": ["check"],
    "pipeline.run": ["run"],
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
