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
  SR_2jet: {cut: nJetsAll == 2, observable: mJJ, bins: {start: 20, stop: 300, count: 14}, label: '$m_{jj}$', unit: GeV}
  SR_3jet: {cut: nJetsAll == 3, observable: mJJ, bins: {start: 20, stop: 300, count: 7}, label: '$m_{jj}$', unit: GeV}
samples:
  WH: {files: data/wh.root, scale: 1000, normfactor: mu}
  Wjets: {files: data/sherpa.root}
  ttbar: {files: data/ttbar.root, normsys: {ttbar_xsec: [0.94, 1.06]}}
systematics:
  Wjets_generator: {sample: Wjets, alternative: data/pythia.root, closure: [pTV, dRJJ]}

# (b) Whole events with a lepton, jets and MET: ttbar, and a 600 GeV W' that the unfolder is not trained on.
# The pseudo-data hold both at the cross-sections below, so mu_Wprime is 1 within its uncertainty.
unfolding:
  train: data/simulation/*.parquet      # each file is one process
  collections:
    lepton: {truth: GenLepton, reco: Lepton, cut: pt > 25 && abs(eta) < 2.5}
    jet: {truth: GenJet, reco: Jet, cut: pt > 30 && abs(eta) < 2.5, extra: [btag]}
    met: {truth: GenMET, reco: MET}
  selection: Length$(lepton_pt) == 1 && Length$(jet_pt) >= 2 && met_pt > 20
  data: data/recorded/*.parquet
  spectra:
    mjj:
      observable: mass(jet[0] + jet[1])
      bins: [0, 80, 120, 170, 240, 320, 420, 600]
      overflow: true
      label: $m_{jj}$
      unit: GeV
  predictions:                          # truth level only
    ttbar_events: {files: data/ttbar_generated.parquet, cross_section: 80, normfactor: norm_ttbar}
    Wprime_events: {files: data/wprime_generated.parquet, cross_section: 20, normfactor: mu_Wprime}
  poi: mu_Wprime
