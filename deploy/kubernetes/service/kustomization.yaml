# The shape of any service. An overlay fills in SERVICE.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [api.yaml, migrate.yaml]
patches:
  - target: {kind: Deployment|Job}
    path: hardening.yaml
