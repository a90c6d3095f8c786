apiVersion: apps/v1
kind: Deployment
metadata:
  name: ironwood
spec:
  replicas: 1
  strategy:
    type: Recreate # the old pod holds the host's TPU and the volume
  progressDeadlineSeconds: 4200
  selector:
    matchLabels:
      app.kubernetes.io/name: ironwood
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ironwood
    spec:
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu7x
        cloud.google.com/gke-tpu-topology: 2x2x1
      terminationGracePeriodSeconds: 340 # preStop, then --shutdown-timeout, then the exit
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named vllm would set VLLM_PORT
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
      - name: server
        image: vllm-ironwood
        args:
        - Qwen/Qwen3.5-397B-A17B-FP8
        - --port=8000
        - --data-parallel-size=8
        - --enable-expert-parallel
        - --kv-cache-dtype=fp8
        - --reasoning-parser=qwen3
        - --enable-auto-tool-choice
        - --tool-call-parser=qwen3_coder
        - '--additional-config={"compile_cache": "/data/compile-cache"}'
        # vLLM drains on SIGTERM only with a timeout.
        - --shutdown-timeout=300
        - --api-server-count=1
        # Images and videos come only as data: URLs. To fetch them too, end this list with --allowed-media-domains and
        # an entry for each domain.
        env:
        - name: HF_HOME
          value: /data/huggingface
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: hub-token, key: token, optional: true}
        - name: VLLM_API_KEY # only health and metrics answer without it, and the server refuses an empty one
          valueFrom:
            secretKeyRef: {name: api-key, key: key}
        ports:
        - {name: http, containerPort: 8000}
        resources:
          # No CPU or memory limit: the pod has the host to itself. The requests keep it from being evicted first.
          requests: {google.com/tpu: 4, cpu: 32, memory: 256Gi}
          limits: {google.com/tpu: 4}
        startupProbe: # an hour, for a first start that downloads the weights
          httpGet: {path: /health, port: http}
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 360
        readinessProbe:
          httpGet: {path: /health, port: http}
          periodSeconds: 10
          timeoutSeconds: 10
          failureThreshold: 3
        livenessProbe: # unlike /health, this fails if a step hangs
          httpGet: {path: /health_generate, port: http}
          periodSeconds: 30
          timeoutSeconds: 25
          failureThreshold: 4
        lifecycle:
          preStop: # after SIGTERM new requests fail, so first let the Service stop sending them
            sleep: {seconds: 10}
        securityContext:
          allowPrivilegeEscalation: false
        volumeMounts:
        - {name: data, mountPath: /data}
        - {name: shared-memory, mountPath: /dev/shm}
      volumes:
      - name: data
        persistentVolumeClaim: {claimName: ironwood}
      - name: shared-memory
        emptyDir: {medium: Memory, sizeLimit: 16Gi}
