from django.contrib import admin
from django.urls import include, path
from members import views

urlpatterns = [
    path("", views.members),
    path("members", views.sign_up),
    path("import", views.start_import),
    path("admin/", admin.site.urls),
    path("queues/", include("queue_service.contrib.django.urls")),
]
