"""The names of a spectrum's checks, and what each says when it passes."""

# Three standard deviations. With about ten checks, one sound measurement in forty fails one by chance.
PASSING = 0.0027
LEFT_OUT = "stress without "

STATEMENTS = {
    "closure": "Held-out simulation unfolds to its truth",
    "stress": "Simulation that is reweighted like the data unfolds to its truth",
    "fold back": "The result, folded back, gives the data's reco spectra",
    "reco match": "Some reweighting of the simulation gives the data's reco distributions",
    "scale": "The data show no undeclared shift in the energy scale of any collection",
    "resolution": "The data show no undeclared change in the resolution of any collection",
    "bottom line": "The result excludes a model no more strongly than the reco events do",
    "pulls": "Pseudo-experiments scatter no more than the statistical uncertainty",
    "iterative Bayes": "Iterative Bayesian unfolding gives the same result",
}


def statement(check: str) -> str:
    if check.startswith(LEFT_OUT):
        return f"The process {check.removeprefix(LEFT_OUT)} unfolds to its truth when the prior is left without it"
    return STATEMENTS[check]
