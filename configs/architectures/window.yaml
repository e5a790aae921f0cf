# A sliding window in every layer, as in Mistral 7B.
mixers:
  local: {kind: window}
pattern: [local]
