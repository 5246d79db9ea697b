# Build and push the image (docs/docker.md), put the AWS_* variables in a secret, then: kubectl apply -f kubernetes.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: img2shards
spec:
  completionMode: Indexed
  completions: 32 # The same as --world_size.
  parallelism: 32
  backoffLimitPerIndex: 10
  podReplacementPolicy: Failed # An object store has no locks, so the old pod must be gone before its rank starts again.
  podFailurePolicy:
    rules:
      - action: Ignore # A preemption is no failure.
        onPodConditions:
          - type: DisruptionTarget
      - action: FailJob # Bad flags or a bad list: trying again will not help.
        onExitCodes:
          operator: In
          values: [2]
      - action: FailIndex # Finished, but with too few images.
        onExitCodes:
          operator: In
          values: [3]
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: img2shards
          image: registry.example.com/img2shards
          args:
            - --url_list=s3://my-bucket/laion400m-list
            - --url_col=url
            - --caption_col=caption
            - --output_folder=s3://my-bucket/laion400m
            - --work_dir=/data
            - --rank=$(RANK)
            - --world_size=32
            - --log_format=json
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          envFrom:
            - secretRef:
                name: object-store
          resources:
            limits: # One worker starts for each CPU of the limit.
              cpu: "16"
              memory: 16Gi
          volumeMounts:
            - name: spools
              mountPath: /data
      volumes:
        - name: spools
          emptyDir: {}
