# A template that never runs by itself: kubectl create job doctor --from=cronjob/ironwood-doctor
apiVersion: batch/v1
kind: CronJob
metadata:
  name: ironwood-doctor
spec:
  suspend: true
  schedule: "@yearly"
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        metadata:
          labels:
            app.kubernetes.io/name: ironwood-doctor
        spec:
          restartPolicy: Never
          nodeSelector:
            cloud.google.com/gke-tpu-accelerator: tpu7x
            cloud.google.com/gke-tpu-topology: 2x2x1
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
          containers:
          - name: doctor
            image: vllm-ironwood
            command: [ironwood, doctor]
            resources:
              limits: {google.com/tpu: 4}
            securityContext:
              allowPrivilegeEscalation: false
