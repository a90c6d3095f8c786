# A pilot of two local servers, one with its prefix cache off. docs/pilot.md starts them and explains every key.
# The prices and the other facts about the endpoints are made up.
name: Agents on the demo model

workload:
  kind: agents
  shared_tokens: 1000
  turns: 6
  turn_tokens: 150
  output_tokens: 24
  sub_agents: 4
concurrency: [1, 4, 8]
repeats: 4  # of each level; the default of 6 gives narrower intervals

goals:
  first_token_seconds: 2
  tokens_per_second_per_user: 5
  share: 90%
  recovery_minutes: 30
  saving: 10%
error_budget: 1%
quality:
  generated_questions: 300  # the default of 500 gives a narrower interval
  max_tokens: 32
operator_dollars_per_hour: 100

endpoints:
  - name: Today  # the first is the baseline
    url: http://127.0.0.1:8001
    model: demo
    accelerator: CPU
    chips: 1
    region: local
    precision: FP8 weights, BF16 pages
    software: vllm-ironwood, no prefix cache
    utilisation: 60%
    operator_hours_per_month: 8
    recovery_minutes: 10
    price: {conservative: 8.00, optimistic: 4.50}

  - name: Candidate
    url: http://127.0.0.1:8002
    model: demo
    accelerator: CPU
    chips: 1
    region: local
    precision: FP8 weights, FP8 pages
    software: vllm-ironwood, prefix cache
    utilisation: 60%
    operator_hours_per_month: 16
    recovery_minutes: 20
    price: {conservative: 12.00, optimistic: 5.40}
