# ms-marco-MiniLM-L6-v2, 23M. It scores a document for a query.
source:
  uri: hf://cross-encoder/ms-marco-MiniLM-L6-v2
  revision: 233902d25c440f23af6f7d6e94d2946bac0bee0a
