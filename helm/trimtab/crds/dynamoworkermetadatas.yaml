# Dynamo's processes find each other through these objects. Helm leaves the CRD alone if it exists.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: dynamoworkermetadatas.nvidia.com
spec:
  group: nvidia.com
  scope: Namespaced
  names:
    kind: DynamoWorkerMetadata
    plural: dynamoworkermetadatas
    singular: dynamoworkermetadata
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [data]
              properties:
                data: {type: object, x-kubernetes-preserve-unknown-fields: true}
