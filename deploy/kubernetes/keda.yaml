# Scales the Deployment of single-node.yaml by its load. Needs KEDA, and a Prometheus that scrapes the pods.
# See docs/deploying.md.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: lockstep
spec:
  scaleTargetRef: {name: lockstep}
  minReplicaCount: 1  # with no pod, nothing would report the first request
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A pod takes minutes to come back, so let them go slowly.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        # Running ones count too: the queue alone is empty whenever there are just enough pods.
        query: >-
          sum(vllm:num_requests_running{model_name="meta-llama/Llama-3.1-8B-Instruct"}
          + vllm:num_requests_waiting{model_name="meta-llama/Llama-3.1-8B-Instruct"})
        threshold: "128"  # for each pod: half of what its two replicas accept before they answer 429
        ignoreNullValues: "false"  # a lost scrape is an error, and not an idle fleet
