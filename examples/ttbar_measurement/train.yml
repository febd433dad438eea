# pyhf-neural unfold train train.yml -o unfolder.safetensors
unfolding:
  train: ../../../shared/data/events/train/*.parquet
  collections:
    lepton: {truth: GenLepton, reco: Lepton, cut: pt > 25 && abs(eta) < 2.5}
    jet: {truth: GenJet, reco: Jet, cut: pt > 30 && abs(eta) < 2.5, extra: [btag]}
    met: {truth: GenMET, reco: MET}
  selection: Length$(lepton_pt) == 1 && Length$(jet_pt) >= 2 && met_pt > 20
