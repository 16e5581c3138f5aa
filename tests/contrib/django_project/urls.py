from django.urls import include, path

urlpatterns = [
    path("büro/queues/", include("queue_service.contrib.django.urls")),
    path("queues/", include("queue_service.contrib.django.urls", namespace="second")),
]
