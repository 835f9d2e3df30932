# The published reference run: both protocols on their real data, with two substitute backbones.
task: sst2
train_rows: 10000
model: google-bert/bert-base-uncased@86b5e0934494bd15c9632b12f734a8a67f723594
adapter: bert-base-sst2
max_tokens: 256
pooling: first
calibrate: false

intents: banking77
decoder: HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac
sentence_encoder: sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41

exit_base: google-bert/bert-base-uncased@86b5e0934494bd15c9632b12f734a8a67f723594
exit_adapter: bert-base-sst2-exits
narrow_adapter: e5-small-sst2-exits
rival: distilbert/distilbert-base-uncased-finetuned-sst-2-english@714eb0fa89d2f80546fda750413ed43d93601a13
best_tolerance: 0.03
layer_budget: 4.3 # the aim is 4.5, less a margin for the sampling error of a mean depth
