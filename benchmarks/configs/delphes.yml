unfolding:
  train:
    - ../../../shared/data/delphes/dijets_cteq6l1.parquet
    - ../../../shared/data/delphes/dijets_cteq6l1_biased.parquet
    - ../../../shared/data/delphes/ttbar_cteq6l1_biased.parquet
    - ../../../shared/data/delphes/wjets_cteq6l1_biased.parquet
    - ../../../shared/data/delphes/zjets_cteq6l1.parquet
    - ../../../shared/data/delphes/zjets_cteq6l1_biased.parquet
