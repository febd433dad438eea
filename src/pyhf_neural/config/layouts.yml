nanoaod:
  tree: Events
  weight: genWeight
  objects:
    electron: {prefix: Electron}
    muon: {prefix: Muon}
    jet: {prefix: Jet}
    met: {prefix: MET}
  unfolding:
    truth: {prefix: GenJet}
    reco: {prefix: Jet}
    match: {index: Jet_genJetIdx}
  event_unfolding:
    electron: {truth: {prefix: GenDressedLepton}, truth_cut: abs(GenDressedLepton_pdgId) == 11, reco: {prefix: Electron}}
    muon: {truth: {prefix: GenDressedLepton}, truth_cut: abs(GenDressedLepton_pdgId) == 13, reco: {prefix: Muon}}
    jet: {truth: {prefix: GenJet}, reco: {prefix: Jet}}
    met: {truth: {prefix: GenMET}, reco: {prefix: MET}}

physlite:
  tree: CollectionTree
  weight: EventInfoAuxDyn.mcEventWeights[0]
  objects:
    electron: {prefix: AnalysisElectronsAuxDyn, unit: MeV}
    muon: {prefix: AnalysisMuonsAuxDyn, mass: 105.6583755, unit: MeV}
    jet: {prefix: AnalysisJetsAuxDyn, unit: MeV}
    # There is no MET: the file stores only its soft terms, from which each analysis rebuilds its own.
  unfolding:
    truth: {prefix: AntiKt4TruthDressedWZJetsAux, unit: MeV}
    reco: {prefix: AnalysisJetsAuxDyn, unit: MeV}

delphes:
  tree: Delphes
  weight: Event.Weight[0]
  objects:
    electron: {prefix: Electron}
    muon: {prefix: Muon}
    jet: {prefix: Jet}
    met: {pt: MissingET.MET, phi: MissingET.Phi}
  unfolding:
    truth: {prefix: GenJet}
    reco: {prefix: Jet}
  event_unfolding:
    electron:
      truth: {prefix: Particle}
      truth_cut: Particle.Status == 1 && abs(Particle.PID) == 11
      reco: {prefix: Electron}
    muon:
      truth: {prefix: Particle}
      truth_cut: Particle.Status == 1 && abs(Particle.PID) == 13
      reco: {prefix: Muon}
    jet: {truth: {prefix: GenJet}, reco: {prefix: Jet}}
    met: {truth: {pt: GenMissingET.MET, phi: GenMissingET.Phi}, reco: {pt: MissingET.MET, phi: MissingET.Phi}}

# The published DSNN's events x 6 x 5 array: electron, muon, three jets and MET; pT, eta, phi, mass and ID.
dsnn:
  objects:
    electron: {pt: "tensor[0][0]", eta: "tensor[0][1]", phi: "tensor[0][2]", mass: "tensor[0][3]"}
    muon: {pt: "tensor[1][0]", eta: "tensor[1][1]", phi: "tensor[1][2]", mass: "tensor[1][3]"}
    jet:
      pt: ["tensor[2][0]", "tensor[3][0]", "tensor[4][0]"]
      eta: ["tensor[2][1]", "tensor[3][1]", "tensor[4][1]"]
      phi: ["tensor[2][2]", "tensor[3][2]", "tensor[4][2]"]
      mass: ["tensor[2][3]", "tensor[3][3]", "tensor[4][3]"]
      extra:
        flavour: ["10 * tensor[2][4]", "10 * tensor[3][4]", "10 * tensor[4][4]"]
    met: {pt: "tensor[5][0]", phi: "tensor[5][2]"}
