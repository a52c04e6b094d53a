upstreams:
  main:
    url: http://engine:8000
    expand_addresses: true

plans:
  free:
    limit_policy: {requests_per_minute: 60, tokens_per_month: 100000}
