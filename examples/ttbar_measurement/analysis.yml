# pyhf-neural run analysis.yml -o out
# The cross-sections and uncertainties here are made up for the exercise.
luminosity: {value: 140, uncertainty: 0.015}              # 1/pb

unfolding:
  model: unfolder.safetensors
  data:
    parts:                                                # pseudo-data: only their reco branches are read
      - ../../../shared/data/events/test/ttbar_retuned.parquet
      - {files: &wjets ../../../shared/data/events/train/wjets.parquet, cut: event % 3 == 0}

  background:
    Wjets:
      files: *wjets
      cut: event % 3 != 0
      scale: 0.003571                                     # pb for each event
      normsys: {Wjets_rate: [0.85, 1.15]}
      variations:
        Wjets_shape: {up: {factor: 0.9 + 0.1 * Sum$(Jet_pt) / 150}}

  detector:
    JES:
      nominal: &ttbar ../../../shared/data/events/train/ttbar.parquet
      up: {branches: {Jet_pt: 1.02 * Jet_pt, Jet_mass: 1.02 * Jet_mass}}
      down: {branches: {Jet_pt: 0.98 * Jet_pt, Jet_mass: 0.98 * Jet_mass}}
    lepton_efficiency: {nominal: *ttbar, up: {factor: "1.01"}}

  spectra:
    ht: {observable: Sum$(jet_pt), bins: [60, 150, 200, 260, 340, 450, 900], label: $H_T$, unit: GeV, overflow: true}
    lepton_pt: {observable: "lepton_pt[0]", bins: [25, 40, 60, 90, 140, 250], label: $p_T^\ell$, unit: GeV}

  predictions:
    ttbar:
      files: *ttbar
      cross_section: 130
      normfactor: mu
      variations:
        radiation: {up: {factor: 0.72 + 0.06 * Length$(GenJet_pt)}}
        top_pt: {up: {factor: 1.1 - 0.1 * Sum$(GenJet_pt) / 300}}

  grids:
    c:                                                    # an amplitude that grows as 1 + c (pT / 500 GeV)^2
      constant: {files: *ttbar, scale: 0.003045}
      linear: {files: *ttbar, scale: 0.003045, weight: 2 * (Max$(GenLepton_pt) / 500)^2}
      quadratic: {files: *ttbar, scale: 0.003045, weight: (Max$(GenLepton_pt) / 500)^4}
      values: {start: -3, stop: 2, count: 10}
      normfactor: rate
      spectra: [lepton_pt]

  unbinned: true
  publication:
    comment: Fiducial ttbar cross-sections with one lepton and two or more jets, measured in simulated pseudo-data.
    reaction: P P --> TOP TOPBAR X
    energy: 13000
    qualifiers: {Jets: "anti-kt, R = 0.4"}
