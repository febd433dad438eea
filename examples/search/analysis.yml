# A search for a Z' that decays to top quarks, on toy ntuples.
#   python make_ntuples.py
#   pyhf-neural run analysis.yml -o out
luminosity: 1000                        # 1/pb
tree: Events

regions:
  SR_1b: &signal_region
    cut: n_btags == 1 && met > 80 && lepton_pt > 45
    observable: mass
    bins: [300, 400, 500, 600, 700, 800, 900, 1000, 1100, 1200, 1400, 1600]
    label: $m_{t\bar{t}}$
    unit: GeV
    log: true
  SR_2b: {<<: *signal_region, cut: n_btags == 2 && met > 80 && lepton_pt > 45}
  CR_top: {<<: *signal_region, cut: n_btags == 2 && met <= 80 && lepton_pt > 45, bins: [300, 400, 500, 600, 800, 1200], log: false}
  CR_W:
    cut: n_btags == 0 && lepton_pt > 45
    observable: met
    bins: [20, 50, 80, 110, 150, 200, 300]
    label: $p_T^{miss}$
    unit: GeV
  VR_1b: {<<: *signal_region, cut: n_btags == 1 && met <= 80 && lepton_pt > 45, validation: true, overflow: true}

samples:
  ttbar: {files: ntuples/ttbar.root, weight: genWeight, cross_section: 30, normfactor: norm_ttbar, label: '$t\bar{t}$'}
  W+jets: {files: ntuples/wjets.root, weight: genWeight, cross_section: 40, normfactor: norm_W}
  single top: {files: ntuples/singletop.root, weight: genWeight, cross_section: 4, normsys: {single_top_rate: [0.9, 1.1]}}
  diboson: {files: ntuples/diboson.root, weight: genWeight, cross_section: 2, normsys: {diboson_rate: [0.7, 1.3]}}
  Zprime1000: &signal
    files: ntuples/zprime1000.root
    weight: genWeight
    cross_section: 0.15
    normfactor: mu
    normsys: {signal_acceptance: [0.95, 1.05]}
    point: {mass_GeV: 1000}
    label: Z' (1 TeV)
  Zprime600: {<<: *signal, files: ntuples/zprime600.root, cross_section: 1.2, point: {mass_GeV: 600}}
  Zprime800: {<<: *signal, files: ntuples/zprime800.root, cross_section: 0.4, point: {mass_GeV: 800}}
  Zprime1200: {<<: *signal, files: ntuples/zprime1200.root, cross_section: 0.06, point: {mass_GeV: 1200}}
  Zprime1400: {<<: *signal, files: ntuples/zprime1400.root, cross_section: 0.025, point: {mass_GeV: 1400}}
data: ntuples/data.root
normfactors:
  norm_ttbar: {bounds: [0, 3]}
  norm_W: {bounds: [0, 3]}

systematics:
  luminosity: {up: {factor: 1.017}, down: {factor: 0.983}}
  # Other weights. A systematic without a down side is mirrored.
  pileup: {up: {factor: sf_pileup_up}, down: {factor: sf_pileup_down}}
  b_tagging: {up: {factor: sf_btag_up}, down: {factor: sf_btag_down}}
  mistagging: {up: {factor: sf_mistag_up}, down: {factor: sf_mistag_down}}
  lepton_efficiency: {up: {factor: sf_lepton_up}, down: {factor: sf_lepton_down}}
  trigger: {up: {factor: sf_trigger}, prune: 0.001}
  top_pt: {samples: ttbar, up: {factor: w_top_pt}}
  top_ISR: {samples: [ttbar, single top], up: {factor: w_isr_up}, down: {factor: w_isr_down}}
  top_FSR: {samples: [ttbar, single top], up: {factor: w_fsr_up}, down: {factor: w_fsr_down}}
  W_scale: {samples: W+jets, up: {weight: genWeight * w_scale_up}, down: {weight: genWeight * w_scale_down}}
  # Other branches, which move events between bins and regions.
  jet_scale: {up: {branches: {mass: mass_jes_up}}, down: {branches: {mass: mass_jes_down}}}
  jet_resolution: {up: {branches: {mass: mass_jer}}, smooth: true, samples: ttbar}
  MET_soft_term: {up: {branches: {met: met_soft_up}}, down: {branches: {met: met_soft_down}}}
  lepton_scale: {up: {branches: {lepton_pt: lepton_pt_scale_up}}, down: {branches: {lepton_pt: lepton_pt_scale_down}}}
  # Other trees and other files.
  b_jet_scale: {up: {tree: flavour_up}, down: {tree: flavour_down}}
  ttbar_shower: {samples: ttbar, up: {files: ntuples/ttbar_shower.root}, smooth: true}
  ttbar_generator: {samples: ttbar, up: {files: ntuples/ttbar_generator.root}, smooth: true}
