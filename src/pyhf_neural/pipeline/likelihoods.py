"""Which workspaces a run makes, and what goes into each."""

from dataclasses import dataclass
from pathlib import Path

from pyhf_neural.aliases import Json
from pyhf_neural.config.analysis import Analysis
from pyhf_neural.config.learned import LearnedSystematic
from pyhf_neural.export.root import write_histograms
from pyhf_neural.fitting.inference import Inference
from pyhf_neural.pipeline import predictions, workspaces
from pyhf_neural.pipeline.learned import Learned, inject
from pyhf_neural.storage import stamp, write_json
from pyhf_neural.workspace.files import as_workspace, editable, make_patch, model_patch


@dataclass(frozen=True)
class Likelihood:
    """What goes into one workspace: the regions' `base`, the unfolded `spectrum`, or both."""

    analysis: Analysis
    learned: dict[str, list[Learned]]
    base: Json | None
    spectrum: Path | None

    @property
    def systematics(self) -> dict[str, LearnedSystematic]:
        samples = [*(self.analysis.samples if self.base else ()), *(self.analysis.predictions if self.spectrum else ())]
        return {name: each for name, each in self.analysis.learned.items() if each.sample in samples}

    @property
    def blind(self) -> list[str]:
        return [name for name, region in self.analysis.regions.items() if region.blind and self.base]

    @property
    def depends(self) -> list[object]:
        analysis, config = self.analysis, self.analysis.unfolding
        depends: list[object] = [self.base, self.spectrum, analysis.poi, self.base and analysis.regions]
        for name, systematic in self.systematics.items():
            choices = systematic.model_dump(exclude={"alternative", "model", "down", "observables"})
            depends.append([name, choices, [[side.model, side.variations] for side in self.learned[name]]])
        if config and self.spectrum:
            depends += predictions.depends(analysis, config)
        return depends

    def _build(self) -> tuple[Json, list[Json]]:
        spec, config, record = editable(self.base) if self.base else {}, self.analysis.unfolding, []
        for name, systematic in self.systematics.items():
            if config and systematic.sample in config.predictions:
                where = {
                    "parameter": systematic.parameter or name,
                    "sample": systematic.sample,
                    "channel": config.channel,
                }
                record.append(where | {"action": "added", "detail": ""})
            else:
                record += inject(spec, name, systematic, self.learned[name])
        if config and self.spectrum:
            channel = dict(predictions.channel(self.analysis, config, self.spectrum, self.learned))
            spec = workspaces.combined(spec, channel, config.poi) if spec else channel
        return dict(Inference(spec, blind=self.blind).workspace if self.blind else as_workspace(spec)), record

    def write(self, folder: Path) -> list[Path]:
        spec, record = self._build()
        contents: Json = {"workspace": spec, "modifiers": stamp("modifiers") | {"record": record}}
        if self.base:
            contents["patch"] = make_patch(self.base, spec)
            contents["patch_for_pyhf_fit"] = model_patch(contents["patch"])
            contents |= {} if self.analysis.workspace else {"workspace_base": self.base}
        for name, content in contents.items():
            write_json(folder / f"{name}.json", content)
        written = [folder / f"{name}.json" for name in contents]
        # An unfolded channel has negative templates, which ROOT's fitters would clip.
        if not self.spectrum:
            written.append(folder / "templates.root")
            write_histograms(
                spec, written[-1], edges={name: each.bins for name, each in self.analysis.regions.items() if each.bins}
            )
        return written


def likelihoods(
    analysis: Analysis, learned: dict[str, list[Learned]], base: Json | None, spectrum: Path | None
) -> dict[str, Likelihood]:
    """By folder. Regions and a spectrum may share events, so they are fitted apart unless the file combines them."""
    spectrum = spectrum if analysis.unfolding and analysis.unfolding.is_fitted else None
    if base and spectrum and analysis.unfolding and not analysis.unfolding.combine:
        return {
            ".": Likelihood(analysis, learned, base, None),
            "unfolded": Likelihood(analysis, learned, None, spectrum),
        }
    return {".": Likelihood(analysis, learned, base, spectrum)} if base or spectrum else {}
