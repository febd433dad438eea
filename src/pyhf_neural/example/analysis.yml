# pyhf-neural run analysis.yml -o out
# Paths are relative to this file. The samples were generated for this project: pp at 13 TeV, in GeV.

# (a) WH -> l nu b b, fitted in m(jj) without b tagging, with a W+jets generator systematic.
# The luminosity is small and the signal is scaled up 1000 times, so that MC statistics don't dominate.
luminosity: 50                          # 1/pb; each sample's weights add up to its cross-section in pb
objects:
  lepton: {prefix: Lepton}
  jet: {prefix: Jet, extra: [flavour]}
  met: {prefix: MET}
regions:
  SR_2jet: {cut: nJetsAll == 2, observable: mJJ, bins: {start: 20, stop: 300, count: 14}}
  SR_3jet: {cut: nJetsAll == 3, observable: mJJ, bins: {start: 20, stop: 300, count: 7}}
samples:
  WH: {files: data/wh.root, scale: 1000, normfactor: mu}
  Wjets: {files: data/sherpa.root}
  ttbar: {files: data/ttbar.root, normsys: {ttbar_xsec: [0.94, 1.06]}}
systematics:
  Wjets_generator: {sample: Wjets, alternative: data/pythia.root, closure: [pTV, dRJJ]}

# (b) The jet pT spectrum of W+jets with a 300 GeV Z', neither of which the unfolder is trained on.
# The pseudo-data hold 5000 W+jets jets and 400 Z' jets, so mu_Zprime is 1 within its uncertainty.
unfolding:
  train: data/training/*.parquet        # each file is one process
  data: data/pseudodata/*.parquet
  spectra:
    jet_pt: {observable: pt, bins: [20, 30, 40, 52, 66, 84, 105, 130, 160, 200, 320]}
  predictions:                          # truth level only; cross_section times luminosity is the number of jets
    Wjets_jets: {files: data/wjets_truth.parquet, cross_section: 100, normfactor: norm_Wjets}
    Zprime_jets: {files: data/zprime_truth.parquet, cross_section: 8, normfactor: mu_Zprime}
  poi: mu_Zprime
