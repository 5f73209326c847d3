# Written by `python -m deploy.chart_files`. Edit the code that it names.
items:
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: logins.gpubus.io
  spec:
    group: gpubus.io
    scope: Cluster
    names:
      kind: Login
      plural: logins
    versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: Tells the gpubus server who runs a command, and lasts a moment.
          type: object
          required:
          - spec
          properties:
            spec:
              type: object
              required:
              - user
              - secretHash
              properties:
                user:
                  type: object
                  properties:
                    username:
                      type: string
                    uid:
                      type: string
                    groups:
                      type: array
                      items:
                        type: string
                    extra:
                      type: object
                      additionalProperties:
                        type: array
                        items:
                          type: string
                secretHash:
                  type: string
                  pattern: ^[0-9a-f]{64}$
              x-kubernetes-map-type: atomic
              x-kubernetes-validations:
              - rule: self == oldSelf
                message: it cannot change
- apiVersion: admissionregistration.k8s.io/v1
  kind: ValidatingAdmissionPolicy
  metadata:
    name: gpubus-logins
  spec:
    failurePolicy: Fail
    matchConstraints:
      resourceRules:
      - apiGroups:
        - gpubus.io
        apiVersions:
        - '*'
        resources:
        - logins
        operations:
        - CREATE
    variables:
    - name: words
      expression: '(size(request.userInfo.username) > 200 ? request.userInfo.username.substring(0, 200) : request.userInfo.username).findAll(''[A-Za-z0-9]+'')'
    - name: notes
      expression: object.metadata.?annotations.orValue({})
    - name: managed
      expression: object.metadata.?managedFields.orValue([])
    validations:
    - expression: object.spec.user.?username.orValue('') == request.userInfo.?username.orValue('') && object.spec.user.?uid.orValue('') == request.userInfo.?uid.orValue('') && object.spec.user.?groups.orValue([]) == request.userInfo.?groups.orValue([]) && object.spec.user.?extra.orValue({}) == request.userInfo.?extra.orValue({})
      reason: Forbidden
      message: a Login has to name the user who creates it
    - expression: '[''0'', ''1'', ''2'', ''3'', ''4'', ''5'', ''6'', ''7'', ''8'', ''9'', ''a'', ''b'', ''c'', ''d'', ''e'', ''f''].exists(slot, object.metadata.name == ([slot] + variables.words).join(''.'').lowerAscii())'
      reason: Forbidden
      message: a Login has to have one of its user's own names
    - expression: '!has(object.metadata.finalizers) && !has(object.metadata.ownerReferences) && size(object.metadata.?labels.orValue({})) <= 16 && size(variables.notes) <= 8 && variables.notes.all(key, size(variables.notes[key]) <= 1024) && size(variables.managed) <= 1 && variables.managed.all(each, each.apiVersion == ''gpubus.io/v1alpha1'' && each.fieldsV1 == {''f:spec'': {}})'
      reason: Forbidden
      message: a Login has to be small, and have no owner and no finalizer
- apiVersion: admissionregistration.k8s.io/v1
  kind: ValidatingAdmissionPolicyBinding
  metadata:
    name: gpubus-logins
  spec:
    policyName: gpubus-logins
    validationActions:
    - Deny
rules:
- apiGroups:
  - gpubus.io
  resources:
  - logins
  verbs:
  - create
