"""Which workspaces a run makes, and what goes into each."""

from dataclasses import dataclass
from pathlib import Path

from pyhf_neural.aliases import Json
from pyhf_neural.config.analysis import Analysis
from pyhf_neural.config.learned import LearnedSystematic
from pyhf_neural.export.root import write_histograms
from pyhf_neural.fitting.inference import Inference
from pyhf_neural.pipeline import inputs, ordinary, predictions
from pyhf_neural.pipeline.learned import Learned, inject
from pyhf_neural.pipeline.regions import Regions
from pyhf_neural.pipeline.signals import signal_grid
from pyhf_neural.storage import stamp, write_json
from pyhf_neural.workspace.channels import combined, with_data_of, without
from pyhf_neural.workspace.files import editable, make_patch, mark_made_up, model_patch


@dataclass(frozen=True)
class Likelihood:
    """What goes into one workspace: the `regions`, the unfolded `spectrum`, or both."""

    analysis: Analysis
    learned: dict[str, list[Learned]]
    regions: Regions | None
    spectrum: Path | None

    @property
    def systematics(self) -> dict[str, LearnedSystematic]:
        analysis = self.analysis
        samples = [*(analysis.samples if self.regions else ()), *(analysis.predictions if self.spectrum else ())]
        return {name: each for name, each in analysis.learned.items() if each.sample in samples}

    @property
    def blind(self) -> list[str]:
        return list(inputs.blind_regions(self.analysis)) if self.regions else []

    @property
    def validation(self) -> list[str]:
        return [name for name, region in self.analysis.regions.items() if region.validation and self.regions]

    @property
    def depends(self) -> list[object]:
        analysis, config = self.analysis, self.analysis.unfolding
        depends: list[object] = [self.spectrum, analysis.poi, self.blind, self.validation]
        if self.regions:
            depends += [self.regions.base, self.regions.files, analysis.patchset, analysis.benchmark]
            depends += [[region.bins for region in analysis.regions.values()]]
            depends += [[sample.point for sample in analysis.samples.values()]]
            # The sides' own settings are in their histograms.
            depends += [[name, each.model_dump(exclude={"up", "down"})] for name, each in analysis.ordinary.items()]
        for name, systematic in self.systematics.items():
            choices = systematic.model_dump(
                exclude={"alternative", "model", "down", "nominal", "observables", "closure"}
            )
            depends.append([name, choices, [[side.model, side.variations] for side in self.learned[name]]])
        if config and self.spectrum:
            depends += predictions.depends(analysis, config)
        return depends

    def _with_systematics(self) -> tuple[Json, Json]:
        """The workspace with every sample and channel, and the record of what was added to it."""
        spec, config = editable(self.regions.base) if self.regions else {}, self.analysis.unfolding
        records: Json = {"record": [], "ordinary": []}
        if self.regions and self.analysis.ordinary:
            records["ordinary"] = ordinary.inject(spec, self.analysis, self.regions.nominals, self.regions.filled)
        for name, systematic in self.systematics.items():
            if config and systematic.sample in config.predictions:
                where = {"parameter": systematic.parameter or name, "sample": systematic.sample}
                records["record"].append(where | {"channel": config.channel, "action": "added", "detail": ""})
            else:
                records["record"] += inject(spec, name, systematic, self.learned[name])
        if config and self.spectrum:
            channel = dict(predictions.channel(self.analysis, config, self.spectrum, self.learned))
            spec = combined(spec, channel, config.poi) if spec else channel
        return editable(spec), records

    def _patches(self, base: Json, spec: Json, fitted: Json) -> Json:
        """A patch for a workspace from elsewhere only adds to it: its data and channels stay the user's."""
        if self.analysis.is_built_here:
            grid = signal_grid(self.analysis, base, base)
            base = mark_made_up(grid.workspace if grid else base, self.blind, "blind")
            base, spec = without(base, self.validation), fitted
        patch = make_patch(base, spec)
        contents = {"patch": patch, "patch_for_pyhf_fit": model_patch(patch)}
        return contents if self.analysis.workspace else contents | {"workspace_base": base}

    def write(self, folder: Path) -> list[Path]:
        spec, records = self._with_systematics()
        grid = signal_grid(self.analysis, self.regions.base, spec) if self.regions else None
        shown = grid.workspace if grid else spec
        if self.blind:
            shown = with_data_of(shown, dict(Inference(shown, blind=self.blind, validation=self.validation).workspace))
        contents: Json = {"workspace": without(shown, self.validation), "modifiers": stamp("modifiers") | records}
        if self.validation:
            contents["workspace_with_validation"] = shown
        if grid:
            # Patches address channels by position, so the background keeps its validation regions.
            grid = grid._replace(background=with_data_of(grid.background, shown))
            contents |= {"workspace_background": grid.background, "patchset": grid.stamped}
            contents["modifiers"]["benchmark"] = grid.benchmark
        if self.regions:
            contents |= self._patches(self.regions.base, spec, contents["workspace"])
        for name, content in contents.items():
            write_json(folder / f"{name}.json", content)
        written = [folder / f"{name}.json" for name in contents]
        # An unfolded channel has negative templates, which ROOT's fitters would clip.
        if not self.spectrum:
            written.append(folder / "templates.root")
            edges = {name: region.bins for name, region in self.analysis.regions.items() if region.bins}
            write_histograms(shown, written[-1], edges=edges)
        return written


def likelihoods(
    analysis: Analysis, learned: dict[str, list[Learned]], regions: Regions | None, spectrum: Path | None
) -> dict[str, Likelihood]:
    """By folder. Regions and a spectrum may share events, so they are fitted apart unless the file combines them."""
    spectrum = spectrum if analysis.unfolding and analysis.unfolding.is_fitted else None
    if regions and spectrum and analysis.unfolding and not analysis.unfolding.combine:
        return {
            ".": Likelihood(analysis, learned, regions, None),
            "unfolded": Likelihood(analysis, learned, None, spectrum),
        }
    return {".": Likelihood(analysis, learned, regions, spectrum)} if regions or spectrum else {}
