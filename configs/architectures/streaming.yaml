# A window and four sink tokens, as in StreamingLLM.
mixers:
  local: {kind: window, sink_tokens: 4}
pattern: [local]
