# The BF16 397B on the two hosts of a 2x2x2 slice. Put your bucket's name in both templates.
# It needs LeaderWorkerSet 0.8.0 or later: earlier ones do not set TPU_PROCESS_ADDRESSES, by which Ironwood's hosts meet.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: ironwood-slice
  annotations:
    leaderworkerset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool # a node pool is a slice
spec:
  replicas: 1
  startupPolicy: LeaderCreated # the leader cannot become ready alone
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      spec:
        nodeSelector:
          cloud.google.com/gke-tpu-accelerator: tpu7x
          cloud.google.com/gke-tpu-topology: 2x2x2
          cloud.google.com/placement-policy-name: slice # the workload policy; without it GKE provisions no slice
        terminationGracePeriodSeconds: 340
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext: {runAsNonRoot: true, fsGroup: 10001}
        containers:
        - name: server
          image: vllm-ironwood
          args:
          - gs://BUCKET/Qwen3.5-397B-A17B
          - --data-parallel-size=16
          - --enable-expert-parallel
          - --kv-cache-dtype=fp8
          - --nnodes=$(LWS_GROUP_SIZE)
          - --node-rank=$(LWS_WORKER_INDEX)
          - --master-addr=$(LWS_LEADER_ADDRESS)
          - --served-model-name=Qwen/Qwen3.5-397B-A17B
          - --port=8000
          - --reasoning-parser=qwen3
          - --enable-auto-tool-choice
          - --tool-call-parser=qwen3_coder
          - --shutdown-timeout=300
          - --api-server-count=1
          # Images and videos come only as data: URLs. To fetch them too, end this list with --allowed-media-domains and
          # an entry for each domain.
          env:
          - name: VLLM_HOST_IP
            valueFrom:
              fieldRef: {fieldPath: status.podIP}
          - name: VLLM_API_KEY # only health and metrics answer without it, and the server refuses an empty one
            valueFrom:
              secretKeyRef: {name: api-key, key: key}
          resources:
            requests: {google.com/tpu: 4, cpu: 32, memory: 256Gi}
            limits: {google.com/tpu: 4}
          ports:
          - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /health_generate, port: http}
            periodSeconds: 30
            timeoutSeconds: 25
            failureThreshold: 4
          lifecycle:
            preStop:
              sleep: {seconds: 10}
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
          - {name: data, mountPath: /data}
          - {name: shared-memory, mountPath: /dev/shm}
        volumes:
        - name: data
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
    workerTemplate:
      spec:
        nodeSelector:
          cloud.google.com/gke-tpu-accelerator: tpu7x
          cloud.google.com/gke-tpu-topology: 2x2x2
          cloud.google.com/placement-policy-name: slice
        terminationGracePeriodSeconds: 340
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext: {runAsNonRoot: true, fsGroup: 10001}
        containers:
        - name: server
          image: vllm-ironwood
          args:
          - gs://BUCKET/Qwen3.5-397B-A17B
          - --data-parallel-size=16
          - --enable-expert-parallel
          - --kv-cache-dtype=fp8
          - --nnodes=$(LWS_GROUP_SIZE)
          - --node-rank=$(LWS_WORKER_INDEX)
          - --master-addr=$(LWS_LEADER_ADDRESS)
          - --headless
          env:
          - name: VLLM_HOST_IP
            valueFrom:
              fieldRef: {fieldPath: status.podIP}
          resources:
            requests: {google.com/tpu: 4, cpu: 32, memory: 256Gi}
            limits: {google.com/tpu: 4}
          lifecycle:
            preStop: # the leader needs this host while it drains, and this one ends when the leader does
              sleep: {seconds: 330}
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
          - {name: data, mountPath: /data}
          - {name: shared-memory, mountPath: /dev/shm}
        volumes:
        - name: data
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
