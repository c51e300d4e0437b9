- {op: add, path: /spec/template/spec/automountServiceAccountToken, value: false}
# These variables would be named after each Service, and so share a prefix with the settings.
- {op: add, path: /spec/template/spec/enableServiceLinks, value: false}
- op: add
  path: /spec/template/spec/containers/0/securityContext
  value:
    runAsNonRoot: true
    runAsUser: 10001
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}
