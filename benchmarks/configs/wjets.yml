objects:
  lepton: {prefix: Lepton}
  jet: {prefix: Jet, extra: [flavour]}
  met: {prefix: MET}
samples:
  Wjets: {files: ../../../shared/data/wjets/wjets_sherpa_train.root, weight: weight}
systematics:
  Wjets_generator: {sample: Wjets, alternative: ../../../shared/data/wjets/wjets_pythia_train.root}
