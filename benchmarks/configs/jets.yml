unfolding:
  train:
    - ../../../shared/data/jets/dijets_ct14.parquet
    - ../../../shared/data/jets/dijets_cteq6l1.parquet
    - ../../../shared/data/jets/dijets_cteq6l1_biased.parquet
    - ../../../shared/data/jets/leptoquark_ct14.parquet
    - ../../../shared/data/jets/leptoquark_ct14_biased.parquet
    - ../../../shared/data/jets/leptoquark_cteq6l1.parquet
    - ../../../shared/data/jets/ttbar_ct14.parquet
    - ../../../shared/data/jets/ttbar_ct14_biased.parquet
    - ../../../shared/data/jets/ttbar_cteq6l1.parquet
    - ../../../shared/data/jets/ttbar_cteq6l1_biased.parquet
    - ../../../shared/data/jets/ttbar_nnpdf23.parquet
    - ../../../shared/data/jets/wjets_ct14_biased.parquet
    - ../../../shared/data/jets/wjets_cteq6l1.parquet
    - ../../../shared/data/jets/wjets_nnpdf23.parquet
    - ../../../shared/data/jets/zjets_ct14.parquet
    - ../../../shared/data/jets/zjets_ct14_biased.parquet
    - ../../../shared/data/jets/zjets_cteq6l1_biased.parquet
    - ../../../shared/data/jets/zjets_nnpdf23.parquet
